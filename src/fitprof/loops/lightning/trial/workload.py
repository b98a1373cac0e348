"""Describes a trial's fit to the search."""

import math
from contextlib import suppress
from typing import Any

import torch

from fitprof.analysis.units import plural
from fitprof.collect.steps.batches import batch_size_of, flatten_loaders
from fitprof.loops.description import describe_loaders
from fitprof.loops.lightning.description import describe, planned_length
from fitprof.loops.lightning.trial import changes
from fitprof.private import lightning_api
from fitprof.session.launch import hydra_job
from fitprof.tune.inside import running_trial
from fitprof.tune.protocol import FitFacts
from fitprof.tune.stopwatch import FitLength


def fit_length(trainer: Any) -> FitLength:
    batches, epochs = planned_length(trainer, "fit")
    if trainer.max_steps != -1:  # under manual optimization, this takes one update a batch
        updates = trainer.max_steps - trainer.global_step
        batches = min(batches, updates * trainer.accumulate_grad_batches)
    length = FitLength(trainer.num_training_batches, epochs, batches)
    if not trainer.enable_validation:
        return length
    return length._replace(
        validate_batches=trainer.val_check_batch or math.inf,
        validate_epochs=trainer.check_val_every_n_epoch or math.inf,
        validate_s=lightning_api.validation_interval_s(trainer) or math.inf,
    )


def in_words(length: FitLength) -> str:
    if length.batches == length.epochs * length.epoch_batches:
        return f"{plural(length.epochs, 'epoch')} of {plural(length.epoch_batches, 'step')}"
    return plural(length.batches, "step")


def samples(trainer: Any, length: FitLength) -> float | None:
    loaders = flatten_loaders(trainer.train_dataloader)
    if len(loaders) != 1 or (size := batch_size_of(loaders[0])) is None:
        return None
    an_epoch = size * length.epoch_batches
    with suppress(TypeError, AttributeError):  # the last batch may be short
        an_epoch = min(an_epoch, len(loaders[0].batch_sampler.sampler))
    return float(trainer.world_size * an_epoch * length.batches / length.epoch_batches)


def caveats(trainer: Any, length: FitLength) -> list[str]:
    notes = []
    if math.isinf(length.epoch_batches):
        notes.append("The training loader has no length, so the length of an epoch is assumed.")
    if math.isinf(length.epochs) and math.isinf(length.batches):
        notes.append("The fit has no last epoch, so its length is assumed.")
    if trainer.early_stopping_callback or trainer.fast_dev_run:
        notes.append("If the fit stops early, one-time costs matter more than is projected.")
    return notes


def workload(trainer: Any, found: dict[str, Any], fit_place: str | None) -> FitFacts:
    """`found` has the settings as they were before the trial changed them."""
    setup, model = describe(trainer, "fit", None).setup, trainer.lightning_module
    describe_loaders(setup, trainer.train_dataloader)
    training = flatten_loaders(trainer.train_dataloader)
    loaders = training + flatten_loaders(trainer.val_dataloaders)
    made = {
        "training loader": [getattr(loader, "dataset", None) for loader in training],
        "loader": [getattr(loader, "dataset", None) for loader in loaders],
        "optimizer": trainer.optimizers,
        "Trainer": [trainer],
    }
    known, job = running_trial().places, hydra_job()
    places = {
        kind: list(dict.fromkeys(known[id(each)] for each in objects if id(each) in known))
        for kind, objects in made.items()
    }
    settings = {
        "precision": setup.precision,
        "matmul_precision": setup.matmul_precision,
        "fused_optimizer": setup.optimizer_kernels == "fused",
        "compile": setup.compiled,
    }
    return FitFacts(
        setup=setup,
        settings=settings | found,
        places=places | {"fit": [fit_place] if fit_place else []},
        loader_is_plain=any(map(changes.has_free_workers, training)),
        batch_is_plain=len(training) == 1 and changes.has_plain_batches(training[0]),
        has_convolutions=any(isinstance(each, torch.nn.Conv2d) for each in model.modules()),
        hydra_config=job.config if job else None,
    )
