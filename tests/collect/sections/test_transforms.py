import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.training import At, Tiny, fit, has_note, trainer


class Pictures(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.transform(torch.arange(36.0).view(1, 6, 6) + index).flatten(), index % 2


class Recording(Tiny):
    def __init__(self):
        super().__init__()
        self.seen = []

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen.append(batch[0].tolist())


def counts(callback):
    return {name: row.count for name, row in callback.profile.sections.items()}


COMPOSED = {
    "v1": lambda: v1.Compose([v1.RandomHorizontalFlip(), v1.RandomCrop((2, 4))]),
    "v2, nested": lambda: v2.Compose(
        [v2.Compose([v2.RandomHorizontalFlip()]), v2.RandomCrop((2, 4))]
    ),
    "sequential": lambda: nn.Sequential(v1.RandomHorizontalFlip(), v1.RandomCrop((2, 4))),
}


@pytest.mark.parametrize(
    ("kind", "workers"),
    [
        *((kind, {}) for kind in COMPOSED),
        *(("v1", {"num_workers": 1, "multiprocessing_context": c}) for c in ("fork", "spawn")),
    ],
)
def test_each_transform_is_timed_and_the_data_is_unchanged(kind, workers):
    transform = COMPOSED[kind]()
    pictures, stored = Pictures(transform), pickle.dumps(transform)
    both = ConcatDataset([Subset(pictures, range(16)), pictures])
    data, models = DataLoader(both, 4, shuffle=True, **workers), (Recording(), Recording())
    torch.manual_seed(0)
    callback = fit(models[0], data, DataLoader(pictures, 4), transforms=True, trace=False)
    torch.manual_seed(0)
    trainer().fit(models[1], data)
    each = ("loader/__getitem__", "transform/RandomHorizontalFlip", "transform/RandomCrop")
    assert counts(callback) == dict.fromkeys(each, 40) | {"loader/collate": 10}
    assert models[0].seen == models[1].seen
    assert data.dataset is both
    assert pictures.transform is transform
    assert pickle.dumps(transform) == stored


def test_a_predicate_chooses_and_a_saved_transform_needs_no_fitprof():
    pictures, saved = Pictures(COMPOSED["v1"]()), []
    save = At(1, lambda: saved.append(pickle.dumps(pictures)))
    wanted = lambda transform: isinstance(transform, v1.RandomCrop)  # noqa: E731
    callback = fit(data=DataLoader(pictures, 4), others=[save], transforms=wanted, trace=False)
    assert [name for name in counts(callback) if name.startswith("transform/")] == [
        "transform/RandomCrop"
    ]
    assert b"fitprof" not in saved[0]


def test_a_stream_and_a_missing_transform():
    class Stream(IterableDataset):
        def __iter__(self):
            return ((torch.ones(8), 0) for _ in range(12))

    callback = fit(data=DataLoader(Stream(), 4), transforms=True, trace=False)
    assert counts(callback) == {"loader/__getitem__": 12, "loader/collate": 3}
    assert has_note(callback.profile, "No transform was found")


def test_wrapped_objects_keep_their_other_uses():
    class Tokenizer(list):
        def __call__(self, x):
            return x

    class Custom(Pictures):
        def __getitem__(self, index):
            x = self.preprocessor(torch.ones(len(self.preprocessor)))
            for step in self.transform:
                x = step(x)
            return x, 0

    data = Custom(nn.ModuleList([nn.Tanh()]))
    data.preprocessor = Tokenizer(range(8))
    found = counts(fit(data=DataLoader(data, 4), transforms=True, trace=False))
    assert (found["transform/Tanh"], found["transform/Tokenizer"]) == (24, 24)
