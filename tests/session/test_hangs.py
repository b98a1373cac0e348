import io
import re
import time
from contextlib import redirect_stderr
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from mlflow import MlflowClient
from torch.utils.data import DataLoader, Subset

import fitprof
from fitprof.session.hangs.pace import Pace
from fitprof.session.hangs.places import Place, listing, message
from tests.servers import wait_for
from tests.training import At, Tiny, dataset, fit, has_note, loader

QUICK = {"trace": False, "estimate": False, "hang_after_s": 0.5}


def reports():
    return list(Path().glob("fitprof_logs/*/hang.txt"))


def told(work):
    with redirect_stderr(io.StringIO()) as stream:
        result = work()
    return result, [line for line in stream.getvalue().splitlines() if line.startswith("fitprof")]


def test_a_sleeping_step_is_named_and_the_profile_and_the_run_are_up_to_date(store):
    client, seen = MlflowClient(store), {}

    def look():
        found = client.search_runs([each.experiment_id for each in client.search_experiments()])
        files = found and {a.path for a in client.list_artifacts(found[0].info.run_id, "profile")}
        if files and {"profile/hang.txt", "profile/report.html"} <= files:
            seen.update(
                run=client.get_run(found[0].info.run_id), saved=fitprof.load("fitprof_logs")
            )
        return seen

    class Stuck(Tiny):
        def training_step(self, batch):
            if self.global_step == 150:
                wait_for(reports)
                wait_for(look)
            return self.loss(batch)

    callback, said = told(lambda: fit(Stuck(), loader(200), tracking_uri=store, **QUICK))
    (text,), run, saved = said, seen["run"], seen["saved"]
    assert re.search(r"in forward at step 150, at .*servers\.py:\d+ in wait_for", text)
    assert "in training_step\n    wait_for(reports)" in reports()[0].read_text()
    assert (saved.totals.steps, saved.totals.samples, saved.status) == (150, 600, "running")
    assert saved.hang in " ".join(str(saved).split())
    assert (run.info.status, run.data.metrics["profile/run/steps"]) == ("RUNNING", 150)
    assert "no progress" in run.data.tags["mlflow.note.content"]

    ended = client.get_run(callback.run_id)
    assert (ended.info.status, ended.data.metrics["profile/run/steps"]) == ("FINISHED", 200)
    assert "no progress" not in ended.data.tags["mlflow.note.content"]
    assert callback.profile.hang is None


class Blocking(Subset):
    def __getitems__(self, indices):
        if indices[0] == 40:
            wait_for(reports)
        return [self.dataset[index] for index in indices]


@pytest.mark.parametrize("loop", ["lightning", "plain"])
def test_a_stuck_loader_worker(loop):
    data = DataLoader(Blocking(dataset(80), range(80)), 4, num_workers=1)

    def plain():
        model = Tiny()
        with fitprof.Profiler(model, mlflow=False, verbose=False, strict=True, **QUICK) as held:
            for batch in held.steps(data):
                model.loss(batch).backward()
                time.sleep(0.02)
        return held

    slowly = At(15, lambda: time.sleep(0.3))
    held, (text,) = told(
        plain if loop == "plain" else lambda: fit(None, data, others=[slowly], **QUICK)
    )
    assert "in the loader at step 10, waiting for a batch from a worker" in text
    assert held.profile.totals.steps == 20
    assert has_note(held.profile, "The run went on after")


def test_a_long_validation_and_a_long_checkpoint_are_no_hang():
    class Slow(Tiny):
        def validation_step(self, batch):
            time.sleep(1.2)

        def on_save_checkpoint(self, checkpoint):
            time.sleep(1.2)

    options = {"enable_checkpointing": True, "num_sanity_val_steps": 1}
    _, said = told(lambda: fit(Slow(), loader(5), loader(1), options, [ModelCheckpoint()], **QUICK))
    assert (said, reports()) == ([], [])


def test_a_stall_that_is_not_yet_a_hang_leaves_no_stale_profile():
    saved = At(90, lambda: wait_for(lambda: fitprof.load("fitprof_logs").totals.steps == 90, 20))
    profile = fit(data=loader(99), others=[saved], trace=False, save_every_s=0.3).profile
    assert (profile.totals.steps, profile.totals.samples, reports()) == (99, 396, [])


def test_a_hang_that_ends_in_an_exception_stays_in_the_profile_without_secrets():
    def give_up():
        wait_for(lambda password="hunter2": reports())
        raise TimeoutError

    with pytest.raises(TimeoutError):
        told(lambda: fit(others=[At(5, give_up)], **QUICK))
    assert "no progress" in fitprof.load("fitprof_logs").hang
    assert "hunter2" not in reports()[0].read_text()


def test_training_is_the_same_when_the_watchdog_saves_beside_it():
    def weights(**settings):
        torch.manual_seed(0)
        model, pauses = Tiny(), [At(step, lambda: time.sleep(0.22)) for step in range(20, 100, 16)]
        profile = told(lambda: fit(model, loader(100), others=pauses, **settings))[0].profile
        return [
            weight.tolist() for weight in model.parameters()
        ], profile and profile.totals.samples

    bare, _ = weights(enabled=False)
    assert weights(**QUICK | {"hang_after_s": 0.1, "save_every_s": 0.1}) == (bare, 400)


def quiet_until_overdue(pace, long_work=False):
    seconds = 0
    while not pace.overdue:
        pace.wait(1, long_work)
        seconds += 1
    return seconds


@pytest.mark.parametrize(
    ("given_s", "longest_s", "limit_s"), [(None, 0, 30), (None, 8, 80), (5, 4, 5)]
)
def test_the_limit_follows_the_runs_pace_unless_it_is_given(given_s, longest_s, limit_s):
    pace = Pace(given_s)
    pace.wait(longest_s, long_work=False)
    pace.progress()
    assert quiet_until_overdue(pace) == limit_s


def test_long_work_is_a_hang_only_when_it_stands_still_for_ten_times_as_long():
    pace = Pace(None)
    for line in range(1000):
        pace.wait(1, long_work=True, position=line)
    assert not pace.overdue
    assert quiet_until_overdue(pace, long_work=True) == pytest.approx(300, abs=1)


def place(rank, step=7, phase="backward", **more):
    return Place(rank=rank, quiet_s=30, step=step, phase=phase, **more)


@given(st.integers(2, 2000), st.data(), st.booleans())
def test_the_rank_that_holds_the_others_up_is_named_first(ranks, data, on_gpus):
    """On GPUs the other hosts run ahead, and wait wherever they next synchronise."""
    culprit = data.draw(st.integers(0, ranks - 1))
    waiting = {"step": 8, "phase": "transfer"} if on_gpus else {"in_collective": True}
    places = [place(rank, stacks="same", **waiting) for rank in range(ranks)]
    places[culprit] = place(culprit, phase="forward", line="train.py:12", stacks="own")
    text = message(places, ranks)
    assert text.split(". ")[1] == f"Rank {culprit} is in forward at step 7, at train.py:12"
    assert (len(text) < 300, listing(places).count("same")) == (True, 1)


def test_a_silent_rank_is_named():
    places = [place(rank, in_collective=True) for rank in (0, 2)]
    assert "Rank 1 does not answer" in message(places, 3)
    assert "Every rank is in backward" in message([*places, place(1, in_collective=True)], 3)


@pytest.mark.parametrize("phase", ["the loader's start", "Mine.on_train_batch_start", "forward"])
def test_the_rank_that_is_behind_within_a_step_is_named_first(phase):
    assert ". Rank 1 is in" in message([place(0, phase="optimizer"), place(1, phase=phase)], 2)[:60]


def test_without_the_store_no_other_rank_is_blamed():
    assert re.findall(r"[Rr]anks? (\d)", message([place(2)], 3, store_answers=False)) == ["0", "2"]


def test_an_early_hang_keeps_what_has_been_measured():
    def look():
        wait_for(lambda: fitprof.load("fitprof_logs").hang)
        seen.append(fitprof.load("fitprof_logs"))

    seen = []
    told(lambda: fit(others=[At(5, look)], hang_after_s=0.2, trace=False))
    assert ("net.0" in seen[0].modules, seen[0].estimate.forward_macs) == (True, 4 * 160)
