"""`fitprof capture`, on real jobs."""

import os
from pathlib import Path

import pytest
import torch

import fitprof
from fitprof.cli import capturing
from fitprof.record.live import CAPTURE_REQUEST, Request, take_request
from fitprof.record.storage import InputError
from tests.live_jobs import beat, job, line_of, plain, stop, wait_for_step, watch
from tests.servers import wait_for
from tests.training import At, Tiny, fit, loader, profiler, run, traced_steps, trainer


def capture(*options, code=0):
    done = run("fitprof", "capture", "fitprof_logs", *options, code=code)
    return plain(done.stdout + done.stderr)


def test_it_names_what_is_slow_now_and_shows_a_stuck_worker():
    with job(workers=2, trace=False, hang_after_s=2) as process:
        wait_for_step(60)
        Path("slow").touch()
        wait_for(lambda: "the data loader" in Path("log").read_text())
        found = capture("--steps", "2")
        Path("stuck").touch()
        wait_for(lambda: beat()["hang"])
        stacks, refused = capture("--stacks"), capture(code=2)
        Path("stuck").unlink()
        stop(process)
    (trace,) = fitprof.load("fitprof_logs").traces
    (file,) = Path().glob("fitprof_logs/*/traces/*")
    assert traced_steps(file) == [trace.first_step, trace.first_step + 1]
    assert f"2 steps from step {trace.first_step}" in found and file.name in found
    assert "Verdict: training waits for the data loader" in found
    assert f"is at {line_of('the storage')}" in found
    assert "Rank 0: in the loader" in stacks and "Thread fitprof-watchdog" in stacks
    assert all(f"training loader's worker {number}" in stacks for number in range(2))
    assert "# the lost mount" in stacks
    assert "The job hangs" in refused and "--stacks" in refused
    assert "no running job" in capture(code=2)


def test_two_ranks_trace_the_same_steps_and_the_slow_one_is_named():
    with job(ranks=2, wait=1, warmup=0) as process:
        wait_for_step(120)
        Path("slow1").touch()
        wait_for(lambda: "the data loader" in Path("log").read_text())
        now, found, stacks = watch(), capture(), capture("--stacks")
        stop(process)
    line = line_of("the storage")
    assert "the data loader on rank 1 takes" in Path("log").read_text()
    assert (now["verdict"], [each["rank"] for each in now["ranks"]]) == ("straggler", [1, 0])
    assert "Verdict: one rank holds the others up" in found and f"1 {line}" in found
    assert "Rank 0:" in stacks and "Rank 1:" in stacks and "no answer" not in stacks
    profile = fitprof.load("fitprof_logs")
    captured = [(t.rank, t.first_step, t.steps) for t in profile.traces if t.reason == "capture"]
    assert captured == [(rank, captured[0][1], 3) for rank in range(2)]
    assert profile.traced_job is None  # the scheduled trace has no partner
    change = max(profile.stretches, key=lambda each: each.total_ms).change
    assert (change.rank, change.part, change.where.endswith(line)) == (1, "loader", True)


@pytest.fixture
def fake_seconds(clock, monkeypatch):
    """A request is taken at once, and the pauses between captures go by the fake clock."""
    clock.time = clock.monotonic
    monkeypatch.setattr("fitprof.session.live.captures.time", clock)
    monkeypatch.setattr("fitprof.session.live.heartbeat.Heartbeat.start", lambda _: None)
    return clock


@pytest.mark.parametrize("max_traces", [2, 10])
def test_a_flood_takes_at_most_a_twentieth_of_the_time_and_no_more_traces(fake_seconds, max_traces):
    clock, callback = fake_seconds, profiler(trace=False, estimate=False, max_traces=max_traces)
    traced = []

    class Flooded(Tiny):
        def training_step(self, batch):
            session = callback._session
            traced.append(session._recorder.last_step.window is not None)
            clock.spend(1000 + 2000 * traced[-1])
            (callback.run_dir / CAPTURE_REQUEST).write_text('{"steps": 2}')
            session._live.heartbeat._lead()
            if session._collectors.at_work and not traced[-1]:  # no fake time passes for those
                wait_for(lambda: not _analysing(session))
            return self.loss(batch)

    trainer(callback).fit(Flooded(), loader(300))
    assert (
        len(callback.profile.traces) == sum(traced) / 2 == min(max_traces, 5)
    )  # 4 s, and 76 s of pause, in 320 s
    assert 2 * (sum(traced) - 2) / clock.monotonic() <= 0.05  # the last one's pause is cut off


def _analysing(session):
    running = session._scheduler.tracer._queue._running
    return running is not None and running.process.running()


def test_a_capture_leaves_the_weights_as_they_would_be(fake_seconds):
    def weights(asks):
        torch.manual_seed(0)
        callback = profiler(trace=False, enabled=asks)

        class Asked(Tiny):
            def on_train_batch_end(self, *_):
                fake_seconds.spend(1000)
                if asks and self.global_step == 20:
                    callback._session._live._captures.order(Request())

        trainer(callback).fit(model := Asked(), loader(40, shuffle=True))
        assert not asks or callback.profile.traces[0].steps == 3
        return [each.tolist() for each in model.parameters()]

    assert weights(True) == weights(False)


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff", b'{"steps": -1}', b'{"steps": "__import__(1)"}', b'{"run": "ls"}', b"[" * 10**6],
    ids=len,
)
def test_what_is_no_request_asks_for_nothing(content):
    (file := Path("request")).write_bytes(content)
    assert (take_request(file), file.exists()) == (None, False)


def test_a_link_a_pipe_and_a_folder_are_not_read():
    Path("mine").write_text('{"steps": 2}')
    Path("link").symlink_to("mine")
    os.mkfifo("pipe")
    Path("folder").mkdir()
    assert [take_request(Path(name)) for name in ("link", "pipe", "folder")] == [None] * 3
    assert take_request(Path("mine")) == Request(2)


def test_without_the_right_to_write_it_says_so(monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    def ask():
        with monkeypatch.context() as patch, pytest.raises(InputError, match="may write to"):
            patch.setattr("fitprof.record.storage.write_atomically", refuse)  # root may, anywhere
            capturing.run("fitprof_logs", None, False, None)

    assert fit(others=[At(5, ask)], trace=False).profile.totals.steps == 20
