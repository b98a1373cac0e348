"""In mid-fit, all that pickles and copies without fitprof does so with it."""

import copy
import pickle
from multiprocessing import get_all_start_methods

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

import fitprof
from tests.training import Tiny, dataset, loader, profiler, python, trainer

ALL = {"transforms": True, "count_samples": lambda batch: 4, "on_trace_ready": lambda _: None}


class Logging(Tiny):
    def loss(self, batch):
        loss = super().loss(batch)
        self.log("loss", loss.detach(), batch_size=4, sync_dist=True)
        return loss


class ByHand(Logging):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class Copying(lightning.Callback):
    copies = 0

    def on_train_batch_start(self, fitter, model, *_):
        for each in (fitter, model, fitter.train_dataloader, fitter.optimizers):
            pickle.loads(pickle.dumps(each))
        twin = copy.deepcopy(fitter)
        assert twin.lightning_module is not model and twin.global_step == fitter.global_step
        assert not [v for v in vars(twin.fit_loop).values() if "fitprof" in repr(type(v))]
        type(self).copies += 1

    on_validation_batch_start = on_test_batch_start = on_train_epoch_end = on_train_batch_start


@pytest.mark.parametrize("kind", [Logging, ByHand])
def test_a_trainer_pickles_and_copies_in_every_kind_of_step(kind):
    def trained(*callbacks):
        torch.manual_seed(0)
        Copying.copies, fitter, model = 0, trainer(Copying(), *callbacks, max_epochs=2), kind()
        fitter.fit(model, loader(8), loader(1))
        fitter.test(model, loader(2), verbose=False)
        return Copying.copies, [weight.tolist() for weight in model.parameters()]

    callback = profiler(**ALL)
    assert trained(callback) == trained()
    assert Copying.copies == 2 * (8 + 1 + 1) + 2
    assert callback.profile.traces and callback.profile.modules


def test_a_plain_loops_objects_pickle_and_copy():
    model = Tiny()
    optimizer, data, x = model.configure_optimizers(), loader(14), torch.ones(8)
    with fitprof.Profiler(model, optimizer, mlflow=False, verbose=False, strict=True, **ALL) as run:
        for batch in run.steps(data):
            model.loss(batch).backward()
            optimizer.step()
            everything = (model, optimizer, data, run)
            for twin, *_ in (pickle.loads(pickle.dumps(everything)), copy.deepcopy(everything)):
                assert torch.equal(twin.net(x), model.net.forward(x))
    assert run.profile.totals.steps == 14


class Data(lightning.LightningDataModule):
    """Its workers are handed its method, and with that the whole Trainer."""

    def __init__(self, method):
        super().__init__()
        self.method = method

    def collate(self, rows):
        return torch.utils.data.default_collate(rows)

    def train_dataloader(self):
        options = {"num_workers": 1, "multiprocessing_context": self.method}
        return DataLoader(dataset(48), 4, collate_fn=self.collate, **options)

    val_dataloader = train_dataloader


@pytest.mark.parametrize("method", sorted({*get_all_start_methods()} - {"fork"}))
def test_workers_that_are_not_forked_get_a_data_modules_method(method):
    script = f"""
from tests.session.test_pickling import *
callback = profiler(**ALL)
trainer(callback).fit(Logging(), Data({method!r}))
print(callback.profile.totals.steps, callback.profile.sections["loader/collate"].count)
"""
    assert python("-c", script).stdout.split() == ["12", "12"]
