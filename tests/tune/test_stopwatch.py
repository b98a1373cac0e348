"""A fit whose costs are known is played to the stopwatch, on a clock that the test moves."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fitprof.tune.stopwatch import FitLength, Stopwatch

INF = math.inf


def play(length, step_s, start_s=0.0, once_s=0.0, workers=0, validation=None, real_epoch=None):
    """Workers deliver their batches all at once. Returns the projection, and the time played."""
    now, burst = once_s, max(1, workers)
    watch = Stopwatch(length, workers, 1, 2.0, 0.0)
    while True:
        now, done, mark = now + start_s, 0, watch.first_mark()
        while mark is not None:
            now += burst * step_s * (done % burst == 0)
            done += 1
            if done == (real_epoch or length.epoch_batches):
                watch.loader_ends(done, now)
                break
            mark = watch.mark(done, now) if done == mark else mark
        if validation:
            batches, each_s = validation
            [(first, most)] = watch.validation_begins([batches], now)
            now += start_s
            for index in range(1, most + 1):
                now += each_s
                if index in (first, most):
                    watch.validation_mark(0, index, now)
            watch.validation_ends(now)
        if watch.epoch_ends(now):
            return watch.projection(), now


@given(
    st.integers(1, 500),
    st.integers(1, 50),
    st.floats(0.001, 2),
    st.floats(0, 3),
    st.floats(0, 60),
    st.sampled_from([0, 1, 4]),
)
def test_the_projection_is_the_whole_fit(bursts, epochs, step_s, start_s, once_s, workers):
    batches = 4 * bursts
    length = FitLength(batches, epochs, batches * epochs)
    whole, _ = play(length, step_s, start_s, once_s, workers)
    assert whole.training_s == pytest.approx(once_s + epochs * (start_s + batches * step_s))


@pytest.mark.parametrize(
    ("cadence", "validations"),
    [
        ({"validate_batches": 1000, "validate_epochs": 1}, 10),
        ({"validate_batches": 250, "validate_epochs": 1}, 40),
        ({"validate_batches": 1000, "validate_epochs": 3}, 3),
        ({"validate_batches": 1500}, 6),
        ({"validate_s": 100}, 10),
    ],
)
def test_validation_counts_as_often_as_the_fit_would_run_it(cadence, validations):
    whole, played_s = play(FitLength(1000, 10, 10_000, **cadence), 0.1, 0.5, validation=(200, 0.02))
    assert whole.training_s == pytest.approx(10 * 100.5 + validations * (0.5 + 200 * 0.02))
    assert played_s < 8


def test_what_is_paid_once_is_told_from_the_pace():
    whole, _ = play(FitLength(1000, 5, 5000), 0.05, start_s=1.0, once_s=30.0)
    assert (whole.first_s, whole.step_s) == pytest.approx((30.0, 0.05))


def test_max_steps_ends_the_fit_within_an_epoch():
    whole, _ = play(FitLength(1000, INF, 2500), 0.1, start_s=1.0)
    assert whole.training_s == pytest.approx(3 * 1.0 + 2500 * 0.1)


def test_a_short_loader_without_a_length_shows_its_length():
    whole, _ = play(FitLength(INF, 7, INF), 0.01, start_s=0.2, real_epoch=12)
    assert whole.training_s == pytest.approx(7 * (0.2 + 12 * 0.01))


def test_an_endless_fit_gets_a_stated_length():
    whole, _ = play(FitLength(INF, INF, INF), 0.01)
    assert whole.training_s == pytest.approx(whole.length.batches * 0.01)
    assert math.isfinite(whole.length.batches)


def test_batches_that_workers_made_ahead_shorten_each_epoch_and_not_the_pace():
    watch, now = Stopwatch(FitLength(1000, 10, 10_000), 1, 1, 2.0, 0.0), 0.0
    while True:
        done, mark = 0, watch.first_mark()
        while mark is not None:
            now, done = now + 0.1 * (mark - done), mark
            mark = watch.mark(done, now)
        watch.drains(done + 4)
        if watch.epoch_ends(now := now + 4 * 0.01):
            break
    whole = watch.projection()
    assert (whole.training_s, whole.step_s) == pytest.approx((10 * (996 * 0.1 + 4 * 0.01), 0.1))
