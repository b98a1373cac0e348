"""`fitprof capture`: asks a running job through a file in its folder, and waits for the answer."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fitprof.analysis.findings import findings
from fitprof.analysis.job.traced import traced_job
from fitprof.analysis.units import plural, seconds
from fitprof.cli import trace_files, watching
from fitprof.cli.output import say
from fitprof.estimator.devices.limits import links_of
from fitprof.record import live as requests
from fitprof.record import storage
from fitprof.record.live import Capture, Live, Request, read_live
from fitprof.record.parts import Record
from fitprof.record.storage import InputError
from fitprof.render import status as statuses
from fitprof.render import terminal
from fitprof.render import watching as words
from fitprof.render.status import Status, aged, last_minute, status_of

_POLL_S, _LOOK_EVERY_S, _SAY_AFTER_S = 0.1, 2.0, 10.0
_OTHER_RANKS_S = 60.0  # after rank 0
_NO_TRACE = "Tracing is off in this job, as it is beside another profiler. The job's log says why."
_STUCK = "A capture needs steps. `fitprof capture --stacks` shows where the job is."


def run(source: str, steps: int | None, stacks: bool, tracking_uri: str | None) -> None:
    status = watching.current(source, tracking_uri)
    _require_job(status, needs_steps=not stacks or steps is not None)
    folder = Path(status.folder or "")
    if not status.folder or read_live(folder) is None:
        raise InputError(
            f"a request goes through the job's folder, and {status.folder} is not here"
        )
    if stacks:
        _stacks(folder)
    if steps is not None or not stacks:
        _capture(folder, steps)


def _require_job(status: Status, needs_steps: bool) -> None:
    if status.status == statuses.HANGS and not needs_steps and status.age_s < _SAY_AFTER_S:
        return
    if status.status == statuses.HANGS and status.process and status.age_s >= _SAY_AFTER_S:
        more = f"`py-spy dump --pid {status.process.pid}` can read it from outside."
        raise InputError(f"the job cannot answer. {words.state(status)} {more}")
    if status.status == statuses.HANGS:
        raise InputError(f"{words.state(status)} {_STUCK}")
    if status.status != statuses.RUNNING:
        raise InputError(f"there is no running job to ask. {words.state(status)}")


def _ask(folder: Path, name: str, request: Request, answered: Callable[[Live, Live], bool]) -> Live:
    """`answered` gets the heartbeats from before the request and of now."""
    file, before, needs_steps = folder / name, read_live(folder), name == requests.CAPTURE_REQUEST
    try:
        storage.write_atomically(file, storage.encode(request))
        file.chmod(0o644)  # the job may be another user's
    except FileNotFoundError:  # the job has taken it already
        pass
    except OSError as error:
        raise InputError(
            f"only someone who may write to {folder} can ask: {error.strerror}"
        ) from None
    began = looked_at = time.monotonic()
    said = False
    try:
        while not ((now := read_live(folder)) and before and answered(before, now)):
            time.sleep(_POLL_S)
            if now is None or time.monotonic() > looked_at + _LOOK_EVERY_S:
                looked_at, status = time.monotonic(), _status(folder, now)
                _require_job(status, needs_steps)
                if now and not said and looked_at > began + _SAY_AFTER_S:
                    said = True
                    say(f"fitprof: {_why_waiting(now, status, needs_steps)}")
    except BaseException:
        with suppress(OSError):
            file.unlink()
        raise
    return now


def _status(folder: Path, live: Live | None) -> Status:
    return aged(status_of(storage.read(folder / storage.PROFILE_FILE, Record), live, folder))


def _why_waiting(live: Live, status: Status, needs_steps: bool) -> str:
    if needs_steps and (left_s := live.next_capture_at - time.time()) > 0:
        return f"waiting {seconds(left_s)}, so that captures take at most 5% of the job's time."
    return f"waiting for the job. {words.state(status)}"


def _stacks(folder: Path) -> None:
    _ask(
        folder,
        requests.STACKS_REQUEST,
        Request(),
        lambda then, now: now.stacks_written > then.stacks,
    )
    text = (folder / requests.STACKS_FILE).read_text(encoding="utf-8", errors="replace")
    terminal.emit("\n".join(map(terminal.inert, text.splitlines())))


def _capture(folder: Path, steps: int | None) -> None:
    first_done_at: list[float] = []

    def answered(then: Live, now: Live) -> bool:
        wanted = (then.capture.number if then.capture else 0) + 1
        if now.ranks[0].captured < wanted:
            return False
        first_done_at.append(time.monotonic())
        waited = first_done_at[-1] - first_done_at[0] > _OTHER_RANKS_S
        return waited or all(rank.captured >= wanted for rank in now.ranks)

    live = _ask(folder, requests.CAPTURE_REQUEST, Request(steps), answered)
    saved = storage.read(folder / storage.PROFILE_FILE, Record)
    record, order = last_minute(saved, live), live.capture or Capture(0, 0, 0)
    own = [t for t in saved.traces if t.reason == "capture" and (t.first_step or 0) >= order.step]
    title, more = "lines were sampled, and no trace was recorded", []
    if own:
        record.traces = own[:1]
        title = f"{plural(own[0].steps, 'step')} from step {own[0].first_step:,}"
        more = _of_ranks(folder, record, own[0].file)
    elif order.steps:
        more = [
            terminal.notes(
                [n for n, k in zip(saved.notes, saved.note_kinds) if k == "traces"] or [_NO_TRACE]
            )
        ]
    else:
        more = [terminal.notes(["The job has had max_traces captures, so later ones only sample."])]
    terminal.emit(words.capture(title, record, findings(record), live.ranks[1:], more))


def _of_ranks(folder: Path, record: Record, own_file: str) -> list[str]:
    """Matches the ranks' traces here, where that costs the job nothing."""
    files = sorted((folder / "traces").glob(f"rank*.{own_file.partition('.')[2]}"))
    where = terminal.inert(f"Trace: {folder / 'traces' / own_file}")
    if (ranks := record.setup.world_size) == 1:
        return [where]
    where += f", and those of {plural(len(files) - 1, 'other rank')} beside it"
    if len(files) < ranks:
        missing = "The other ranks traced other steps, or cannot reach the folder until the end."
        return [where, terminal.notes([missing])]
    traces = trace_files.read_files(files, folder / "traces")
    record.traced_job = traced_job(traces, links_of(traces[0].device))
    return [*(terminal.job_tables(record.traced_job) if record.traced_job else ()), where]
