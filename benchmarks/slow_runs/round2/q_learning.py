"""Lightning-AI/pytorch-lightning 20200: each tiny epoch saved a checkpoint, not every n steps."""

import copy

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

WORDS = ("modelcheckpoint", "save_checkpoint", "checkpoints", "torch.save", "every_n_train_steps")


class Replay:
    """An epoch is two batches drawn from the stored transitions."""

    def __init__(self, size=4096):
        self.states = torch.randn(size + 1, 128)
        self.actions = torch.randint(6, (size, 1))
        self.rewards = torch.randn(size)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        rows = torch.randint(len(self.rewards), (256,))
        return self.states[rows], self.actions[rows], self.rewards[rows], self.states[rows + 1]


class Agent(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.online = nn.Sequential(
            nn.Linear(128, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 6)
        )
        self.target = copy.deepcopy(self.online).requires_grad_(False)

    def training_step(self, batch, index):
        states, actions, rewards, following = batch
        if self.global_step % 50 == 0:
            self.target.load_state_dict(self.online.state_dict())
        wanted = rewards + 0.99 * self.target(following).amax(1)
        return nn.functional.smooth_l1_loss(self.online(states).gather(1, actions)[:, 0], wanted)

    def configure_optimizers(self):
        return torch.optim.Adam(self.online.parameters(), 1e-4, fused=True)


def train(fixed, watch):
    when = {"every_n_train_steps": 100} if fixed else {"save_on_train_epoch_end": True}  # cause
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=55,
        callbacks=[ModelCheckpoint("saved", save_last=True, **when), *watch.lightning()],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Agent(), DataLoader(Replay(), batch_size=None))
