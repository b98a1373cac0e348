"""The scripts that the benchmark of tune runs: `python -m benchmarks.tuned_jobs NAME CHANGES`.

CHANGES is JSON. Each script makes them by hand, with its library's own options, and knows nothing
of fitprof. Loggers and checkpoints are left as the library has them.
"""

import gc
import json
import sys
import time

import lightning
import numpy as np
import pytorch_lightning
import torch

LOADER = ("num_workers", "persistent_workers", "prefetch_factor", "pin_memory")


class Stopwatch(lightning.Callback, pytorch_lightning.Callback):
    def __init__(self, freezes=False):
        self.freezes = freezes

    def on_fit_start(self, *_):
        self.began = time.perf_counter()

    def on_train_start(self, *_):
        if self.freezes:
            gc.freeze()

    def on_fit_end(self, *_):
        print(f"\nstopwatch {time.perf_counter() - self.began}", flush=True)


def forecasting(loader, watch):
    from pytorch_forecasting import NBeats, TimeSeriesDataSet
    from pytorch_forecasting.data.examples import generate_ar_data

    frame = generate_ar_data(timesteps=200, n_series=40, seed=0)
    series = TimeSeriesDataSet(
        frame,
        time_idx="time_idx",
        target="value",
        group_ids=["series"],
        max_encoder_length=60,
        max_prediction_length=20,
        time_varying_unknown_reals=["value"],
    )
    held_out = TimeSeriesDataSet.from_dataset(series, frame, predict=True)
    lightning.Trainer(max_epochs=4, callbacks=[watch], gradient_clip_val=0.1).fit(
        NBeats.from_dataset(series, widths=[32, 128], log_interval=-1),
        series.to_dataloader(True, 64, **loader),
        held_out.to_dataloader(False, 64, **loader),
    )


def lightly(loader, watch):
    from lightly.loss import NTXentLoss
    from lightly.models.modules import SimCLRProjectionHead
    from lightly.transforms import SimCLRTransform
    from torchvision.datasets import FakeData

    class SimCLR(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            nn, self.criterion = torch.nn, NTXentLoss()
            self.net = nn.Sequential(
                *(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.ReLU()),
                *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), SimCLRProjectionHead(64, 64, 32)),
            )

        def training_step(self, batch, _):
            return self.criterion(*map(self.net, batch[0]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.06)

    images = FakeData(1280, (3, 32, 32), transform=SimCLRTransform(input_size=32))
    data = torch.utils.data.DataLoader(images, 32, shuffle=True, **loader)
    pytorch_lightning.Trainer(max_epochs=3, callbacks=[watch]).fit(SimCLR(), data)


def monai(loader, watch):
    """Segments volumes, as MONAI's Lightning tutorial does: a cache, random crops and a U-Net."""
    from monai import data, losses, transforms
    from monai.networks.nets import UNet

    class Segmenter(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = UNet(3, 1, 2, (4, 8, 16), (2, 2))
            self.loss = losses.DiceLoss(to_onehot_y=True, softmax=True)

        def training_step(self, batch, _):
            return self.loss(self.net(batch["image"]), batch["label"])

        def validation_step(self, batch, _):
            self.log("loss", self.training_step(batch, 0), batch_size=len(batch["image"]))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-3)

    keys, random = ("image", "label"), np.random.RandomState(0)
    made = (
        data.create_test_image_3d(
            64, 64, 64, 6, 12, num_seg_classes=1, channel_dim=0, random_state=random
        )
        for _ in range(48)
    )
    volumes = [dict(zip(keys, pair)) for pair in made]
    augment = transforms.Compose(
        [
            transforms.ScaleIntensityd("image"),
            transforms.RandCropByPosNegLabeld(keys, "label", (32, 32, 32), num_samples=2),
            transforms.RandAffined(keys, prob=1.0, rotate_range=0.3, mode=("bilinear", "nearest")),
            transforms.RandGaussianNoised("image", prob=0.5),
        ]
    )
    crop = transforms.CenterSpatialCropd(keys, 32)
    lightning.Trainer(max_epochs=12, callbacks=[watch]).fit(
        Segmenter(),
        data.DataLoader(
            data.CacheDataset(volumes[:40], augment), batch_size=2, shuffle=True, **loader
        ),
        data.DataLoader(data.CacheDataset(volumes[40:], crop), batch_size=2, **loader),
    )


def trl(loader, watch):
    """A LoRA fine-tune with TRL's defaults, which checkpoint the activations."""
    import datasets
    import peft
    import transformers
    from trl import SFTConfig, SFTTrainer

    class Watch(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            watch.on_fit_start()
            watch.on_train_start()

        def on_train_end(self, *_, **__):
            watch.on_fit_end()

    random = np.random.default_rng(0)
    texts = [" ".join(map(str, random.integers(0, 999, 24))) for _ in range(240)]
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=1024, num_hidden_layers=6, **sizes)
    rows = [{"input_ids": [i % 1024 for i in tokenizer(text).input_ids]} for text in texts]
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)
    arguments = {f"dataloader_{name}": value for name, value in loader.items()}
    arguments |= {"gradient_checkpointing": False} if "checkpointing" in CHANGES else {}
    SFTTrainer(
        transformers.LlamaForCausalLM(config),
        SFTConfig("out", use_cpu=True, bf16=False, num_train_epochs=4, **arguments),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
        callbacks=[Watch()],
    ).train()


def decoding(loader, watch):
    """Its samples wait for storage and then take a core, so workers and threads both matter."""
    from torchvision import datasets, models, transforms

    class Remote(datasets.FakeData):
        def __getitem__(self, index):
            time.sleep(0.002)
            return super().__getitem__(index)

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = models.shufflenet_v2_x0_5(num_classes=10)

        def training_step(self, batch, _):
            return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    augment = transforms.Compose([transforms.RandomResizedCrop(32), transforms.ToTensor()])
    data = torch.utils.data.DataLoader(Remote(1600, (3, 128, 128), transform=augment), 32, **loader)
    lightning.Trainer(max_epochs=3, callbacks=[watch]).fit(Classifier(), data)


def tuned(loader, watch):
    """Its batches are ready-made and its operators are tiny, so one thread is as good as any."""
    from tests.training import Tiny

    torch.set_num_threads(1)
    batches = [(torch.randn(64, 8), torch.arange(64) % 2) for _ in range(500)]
    data = torch.utils.data.DataLoader(batches, None, **loader)
    lightning.Trainer(max_epochs=10, callbacks=[watch]).fit(Tiny(), data)


if __name__ == "__main__":
    CHANGES = json.loads(sys.argv[2]) if sys.argv[2:] else {}
    if "threads" in CHANGES:
        torch.set_num_threads(CHANGES["threads"])
    settings = {name: CHANGES[name] for name in LOADER if name in CHANGES}
    globals()[sys.argv[1]](settings, Stopwatch("gc" in CHANGES))
