"""The sample data."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from hydra.utils import to_absolute_path
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, Subset

from fitprof.app.vision import torchvision

_VALIDATION_EVERY = 5  # every fifth image is held out


class _Images(LightningDataModule):
    """A data module of labelled images."""

    num_classes = 10
    train_set: Dataset[Any]
    val_set: Dataset[Any]

    def __init__(self, batch_size: int, num_workers: int) -> None:
        super().__init__()
        self.batch_size, self.num_workers = batch_size, num_workers

    def _loader(self, dataset: Dataset[Any], shuffle: bool) -> DataLoader[Any]:
        return DataLoader(
            dataset,
            self.batch_size,
            shuffle=shuffle,
            num_workers=self.num_workers,
            persistent_workers=self.num_workers > 0,
            pin_memory=torch.cuda.is_available(),
        )

    def train_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.train_set, shuffle=True)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.val_set, shuffle=False)

    def _hold_out(self, for_training: Any, for_validation: Any) -> None:
        indices = range(len(for_training))
        self.train_set = Subset(for_training, [i for i in indices if i % _VALIDATION_EVERY])
        self.val_set = Subset(for_validation, indices[::_VALIDATION_EVERY])


def enlarge(image: Tensor) -> Tensor:
    return functional.interpolate(image[None], size=32, mode="bilinear")[0]


def distort(image: Tensor) -> Tensor:
    """A random turn, zoom and shift."""
    turn, zoom, right, down = (2 * torch.rand(4) - 1).tolist()
    cos, sin = ((1 + 0.1 * zoom) * f(0.2 * turn) for f in (math.cos, math.sin))
    matrix = torch.tensor([[[cos, -sin, 0.12 * right], [sin, cos, 0.12 * down]]])
    grid = functional.affine_grid(matrix, [1, *image.shape], align_corners=False)
    return functional.grid_sample(image[None], grid, align_corners=False)[0]


def add_noise(image: Tensor) -> Tensor:
    return image + 0.05 * torch.randn_like(image)


class _DigitSet(Dataset[tuple[Tensor, int]]):
    """scikit-learn's digits, as a dataset that applies transforms."""

    def __init__(self, transforms: list[Callable[[Tensor], Tensor]]) -> None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        self.images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
        self.labels, self.transforms = digits.target.tolist(), transforms

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self.images[index]
        for transform in self.transforms:
            image = transform(image)
        return image.expand(3, -1, -1), self.labels[index]


class Digits(_Images):
    """scikit-learn's handwritten digits, which need no download."""

    def setup(self, stage: str) -> None:
        self._hold_out(_DigitSet([enlarge, distort, add_noise]), _DigitSet([enlarge]))


def _pipeline(*steps: Any) -> Any:
    transforms = torchvision().transforms
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    return transforms.Compose([*steps, transforms.ToTensor(), normalize])


class Cifar10(_Images):
    """CIFAR-10, downloaded on first use."""

    def __init__(self, root: str, batch_size: int, num_workers: int) -> None:
        super().__init__(batch_size, num_workers)
        self.root = to_absolute_path(str(Path(root).expanduser()))

    def prepare_data(self) -> None:
        torchvision().datasets.CIFAR10(self.root, download=True)

    def setup(self, stage: str) -> None:
        cifar, transforms = torchvision().datasets.CIFAR10, torchvision().transforms
        augment = _pipeline(transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip())
        self.train_set = cifar(self.root, train=True, transform=augment)
        self.val_set = cifar(self.root, train=False, transform=_pipeline())


class ImageFolder(_Images):
    """The user's images, in one folder a class."""

    def __init__(self, root: str, image_size: int, batch_size: int, num_workers: int) -> None:
        super().__init__(batch_size, num_workers)
        images, transforms = torchvision().datasets.ImageFolder, torchvision().transforms
        folder = Path(to_absolute_path(str(Path(root).expanduser())))
        augment = _pipeline(
            transforms.RandomResizedCrop(image_size), transforms.RandomHorizontalFlip()
        )
        plain = _pipeline(transforms.Resize(image_size), transforms.CenterCrop(image_size))
        training = images(folder / "train" if (folder / "train").is_dir() else folder, augment)
        self.num_classes = len(training.classes)
        if (folder / "train").is_dir() and (folder / "val").is_dir():
            self.train_set, self.val_set = training, images(folder / "val", plain)
        else:
            self._hold_out(training, images(training.root, plain))
