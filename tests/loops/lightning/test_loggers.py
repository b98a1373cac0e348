"""`loggers=True`, with Lightning's real loggers."""

import csv
import warnings
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.loops.lightning.test_step_timing import Planted, Sized
from tests.training import fit, has_note, ours


class Logging(Planted):
    def training_step(self, batch):
        self.log("mine", 1.0)
        return self.loss(batch)


def logged(clock, *loggers, **settings):
    options = {"logger": list(loggers), "log_every_n_steps": 10}
    return fit(Logging(clock), Sized(clock, 40), options=options, trace=False, **settings)


def column(logger, name):
    with Path(logger.log_dir, "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row.get(name)]
    return {int(row["step"]): float(row[name]) for row in rows}


def test_tensorboard_and_csv_get_the_series_and_the_summary(clock):
    table, board = CSVLogger("csv"), TensorBoardLogger("board")
    summary = logged(clock, table, board, loggers=True).profile.metrics()
    scalars, series = EventAccumulator(board.log_dir).Reload().Scalars, "profile/live/total_ms"
    assert column(table, "mine").keys() == {9, 19, 29, 39}
    assert column(table, series) == dict.fromkeys((9, 19, 29, 39), 65)
    assert {event.step: event.value for event in scalars(series)} == column(table, series)
    assert summary["profile/step/forward_ms"] == pytest.approx(7)
    for name, value in summary.items():
        assert column(table, name) == {39: pytest.approx(value)}
        assert [event.value for event in scalars(name)] == [pytest.approx(value)]


def test_by_default_they_get_nothing(clock):
    table = CSVLogger("csv")
    logged(clock, table)
    assert "profile/" not in Path(table.log_dir, "metrics.csv").read_text()


def test_a_logger_that_refuses_costs_one_warning_and_the_others_go_on(clock):
    class Picky(CSVLogger):
        def log_metrics(self, metrics, step=None):
            assert "mine" in metrics

    table = CSVLogger("csv")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        profile = logged(clock, Picky("picky"), table, loggers=True, strict=False).profile
    assert len(ours(caught)) == 1
    assert has_note(profile, "Logging to Picky failed")
    assert column(table, "profile/run/steps") == {39: 40}
