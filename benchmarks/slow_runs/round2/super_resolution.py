"""sanghyun-son/EDSR-PyTorch 126: a whole PNG was decoded for each patch until stored decoded."""

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

WORDS = ("png", "decod", "image.open", "imagefile", "pillow")
SIDE, PATCH, PHOTOS = 384, 48, 24


class Patches(Dataset):
    def __init__(self, decoded):
        self.decoded = decoded

    def __len__(self):
        return 16 * 70

    def __getitem__(self, index):
        if self.decoded:
            photo = np.load(f"{index % PHOTOS}.npy", mmap_mode="r")
        else:
            photo = np.asarray(Image.open(f"{index % PHOTOS}.png"))  # cause
        top, left = torch.randint(SIDE - PATCH, (2,)).tolist()
        patch = photo[top : top + PATCH, left : left + PATCH].astype(np.float32) / 255
        sharp = torch.from_numpy(patch).permute(2, 0, 1)
        return nn.functional.avg_pool2d(sharp, 2), sharp


class Upscaler(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 32, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(32, 32, 3, 1, 1), nn.ReLU(), nn.Conv2d(32, 32, 3, 1, 1))
            for _ in range(2)
        )
        self.last = nn.Sequential(nn.Conv2d(32, 12, 3, padding=1), nn.PixelShuffle(2))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return self.last(x)


def train(fixed, watch):
    rng = np.random.default_rng(0)
    for number in range(PHOTOS):
        coarse = Image.fromarray(rng.integers(0, 256, (48, 48, 3), dtype=np.uint8))
        photo = coarse.resize((SIDE, SIDE), Image.Resampling.BICUBIC)
        photo.save(f"{number}.png")
        np.save(f"{number}.npy", np.asarray(photo))
    model = Upscaler()
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    loader = DataLoader(Patches(decoded=fixed), batch_size=16, shuffle=True, num_workers=1)
    with watch.plain(model, optimizer) as run:
        for small, sharp in run.steps(loader):
            loss = nn.functional.l1_loss(model(small), sharp)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
