"""What a run prints at its end: a summary of bounded length, or a single line."""

import math
import os
import shlex
import textwrap
from collections.abc import Iterable
from pathlib import Path, PurePath

from fitprof.analysis import run_time
from fitprof.analysis.findings import Finding, findings
from fitprof.analysis.findings import verdict as verdict_id
from fitprof.analysis.findings.tunable import tune_command
from fitprof.analysis.metrics import summary
from fitprof.analysis.units import count, ms, plural, seconds, share, size
from fitprof.record.parts import Record
from fitprof.render import restarts, verdict
from fitprof.render.grid import display_width
from fitprof.render.terminal import NO_BREAK, inert

MAX_ROWS, COLUMNS = 17, 80  # the estimate and the links bring a run's lines to 25
_LABEL_COLUMNS = 8
_MAX_COMMAND_ROWS = 3
_MAX_EVIDENCE_ROWS = _MAX_ADVICE_ROWS = _MAX_NOTE_ROWS = 4
_MAX_FINDINGS = 3


def brief(record: Record, command: str | None, folder: str | None) -> str:
    """The summary. It takes at most `MAX_ROWS` rows of a terminal that is `COLUMNS` wide.

    The verdict, the first finding, the figures and the `fitprof show` command are always there.
    The rows that are left go to the next findings' titles, the notes, the `fitprof tune` command
    and those findings' details, in that order. What is left out is counted.
    """
    found, notes = findings(record), record.notes
    top, figures, more = _verdict(record, found), ["", *_figures(record)], _show_command(folder)
    room = MAX_ROWS - _rows(top + figures + more) - 1  # one row counts what is left out
    if found:
        is_verdict = found[0].id in (verdict_id(record), "out_of_memory")
        top += (first := _finding(found[0], record, room, titled=not is_verdict))
        room -= len(first)

    def take(blocks: Iterable[list[str]]) -> list[list[str]]:
        nonlocal room
        taken = []
        for block in blocks:
            if _rows(block) > room:
                break
            room -= _rows(block)
            taken.append(block)
        return taken

    later = take(_also(each) for each in found[1:_MAX_FINDINGS])
    noted = take(_row("Note", note, _MAX_NOTE_ROWS) for note in notes)
    left_out = _left_out(found[1 + len(later) :], notes[len(noted) :])
    room += not left_out
    tune = tune_command(record, found, command)
    offer = take([[_label("Tune") + inert(tune)]] if tune else [])
    details = (_finding(each, record, MAX_ROWS, titled=False) for each in found[1 : 1 + len(later)])
    for title, lines in zip(later, take(details)):
        title += lines
    blocks = [top, *later, figures, *noted, *offer, left_out, more]
    return "\n".join(line for block in blocks for line in block)


def one_line(record: Record, folder: str | None) -> str:
    """The verdict, the step time and the folder, for the later fits of a study or a sweep."""
    found, notes = findings(record), record.notes
    parts = ["healthy" if verdict_id(record) == "healthy" else verdict.headline(record, found)]
    parts += [record.status] * (record.status in ("killed", "running"))
    parts.append(f"step {ms(record.steps.total_ms)}" if record.steps else "step time unknown")
    parts += [plural(len(notes), "note")] * bool(notes)
    parts += [_short_path(folder)] if folder else []
    return inert(f"fitprof verdict: {'; '.join(parts)}")


def _verdict(record: Record, found: list[Finding]) -> list[str]:
    """An error or a hang was printed in full when it happened, so it gives way to a finding."""
    rows = 2 if found and found[0].id != "out_of_memory" else 3
    lines = _wrap(f"fitprof verdict: {verdict.headline(record, found)}", rows, "")
    if ending := record.hang or verdict.ending(record):
        lines += _wrap(ending, 3 if found else 6)
    return lines


def _also(finding: Finding) -> list[str]:
    where = f", at {PurePath(finding.where).name}" if finding.where else ""
    return _wrap(f"{_capital(verdict.title(finding))}{where}", 1, "")


def _capital(title: str) -> str:
    return f"T{title[1:]}" if title.startswith("tip: ") else f"Also: {title}"


def _finding(finding: Finding, record: Record, room: int, titled: bool) -> list[str]:
    """Within `room` rows. The evidence is cut before the fix, which may end in a warning."""
    lines = _also(finding) if titled else []
    text_rows = room - len(lines) - bool(finding.where)
    fix = _wrap(f"Fix: {finding.advice}", min(_MAX_ADVICE_ROWS, text_rows - 1))
    most_rows = _MAX_EVIDENCE_ROWS + 2 * (finding.id == "out_of_memory")  # it lists all holders
    evidence = _wrap(finding.evidence, min(most_rows, text_rows - len(fix)))
    if finding.where and PurePath(finding.where).name not in " ".join(evidence).split():
        evidence.append(_keep_end("  At ", _short_path(finding.where)))
    lines += evidence + fix
    if (saving := verdict.saving(finding, record)) and len(lines) < room:
        lines += _wrap(saving, 1)
    return lines


def _figures(record: Record) -> list[str]:
    return [
        *_row("Step", _step(record), 2),
        *_row("Run", _run(record), 2),
        *_row("Job", restarts.summary(record) or "", 2),
        *_row("Speed", _speed(record), 1),
        *_row("Memory", _memory(record), 1),
    ]


def _step(record: Record) -> str:
    if (steps := record.steps) is None:
        return "unknown: the run has no clean steps"
    split = _listed(f"{name} {share(t / steps.total_ms)}" for name, t in steps.phases_ms.items())
    times = f"{ms(steps.total_ms)} (median {ms(steps.p50_ms)})"
    return f"{times}: {split or 'its phases are unknown on this device'}"


def _run(record: Record) -> str:
    totals, ranks = record.totals, record.setup.world_size
    if not totals.wall_s:
        return "unknown"
    text = plural(totals.steps, "step" if record.stage == "fit" else f"{record.stage} step")
    text += f" on {ranks:,} ranks" * (ranks > 1) + f" in {seconds(totals.wall_s)}"
    shares = ((name, s / totals.wall_s) for name, s in run_time.split(record).items())
    largest = [f"{name} {share(part)}" for name, part in shares if part >= 0.01][:3]
    return f"{text}: {_listed(largest)}" if largest else text


def _speed(record: Record) -> str:
    """A figure that such a run usually has is called unknown if it is absent."""
    figures, is_fit = summary(record), record.stage == "fit"
    samples, tokens, tflops, mfu, hfu = (
        figures.get(f"throughput/{name}")
        for name in ("samples_per_s", "tokens_per_s", "tflops_per_s", "mfu", "hfu")
    )
    parts = [f"{count(samples)} samples/s" if samples else "samples/s unknown"]
    parts += [f"{count(tokens)} tokens/s"] if tokens else []
    parts += [count(1e12 * tflops, "FLOP/s")] if tflops else ["FLOP/s unknown"] * is_fit
    parts += [f"MFU {share(mfu)}"] if mfu else ["MFU unknown"] * (is_fit and not _on_cpu(record))
    parts += [f"HFU {share(hfu)}"] if hfu and hfu != mfu else []
    return _listed(parts)


def _memory(record: Record) -> str:
    memory = record.memory
    parts = [f"tensors {size(memory.peak_bytes) if memory.peak_bytes else 'unknown'}"]
    parts += [f"reserved {size(memory.reserved_bytes)}"] * bool(memory.reserved_bytes)
    parts += [f"process {size(memory.process_peak_bytes)}"] * bool(memory.process_peak_bytes)
    return f"at the peak: {_listed(parts)}"


def _on_cpu(record: Record) -> bool:
    return record.setup.device_type in (None, "cpu")


def _left_out(found: list[Finding], notes: list[str]) -> list[str]:
    """The counts come first, since a long list of ids is cut."""
    parts = [plural(len(notes), "note")] * bool(notes)
    ids = ", ".join(finding.id for finding in found)
    parts += [f"{plural(len(found), 'more finding')}: {ids}"] * bool(found)
    return _row("Omitted", " and ".join(parts), 1) if parts else []


def _show_command(folder: str | None) -> list[str]:
    """A command is never wrapped or cut, so that it can be pasted."""
    if folder is None:
        return [_label("More") + "print the profile; the run has no folder"]
    line = _label("More") + inert(f"fitprof show {shlex.quote(_short_path(folder))}")
    if _rows([line]) > _MAX_COMMAND_ROWS:
        line = _label("More") + "fitprof show FOLDER, with the folder of the report"
    return [line]


def _short_path(path: str) -> str:
    """Relative to the shell's folder, unless the script has moved out of that."""
    shell = os.environ.get("PWD", "")
    try:
        return str(Path(path).relative_to(shell)) if os.path.samefile(shell, ".") else path
    except (OSError, ValueError):
        return path


def _listed(parts: Iterable[str]) -> str:
    return ", ".join(part.replace(" ", NO_BREAK) for part in parts)


def _label(label: str) -> str:
    return label.ljust(_LABEL_COLUMNS)


def _row(label: str, text: str, rows: int) -> list[str]:
    return _wrap(text, rows, _label(label), _label(""))


def _wrap(text: str, rows: int, first: str = "  ", later: str = "  ") -> list[str]:
    """At most that many rows. Text that was cut ends in dots."""
    text = inert(text[: 2 * COLUMNS * rows])
    for width in range(COLUMNS, 0, -1):  # textwrap takes a wide character for one column
        lines = textwrap.wrap(
            text,
            width,
            initial_indent=first,
            subsequent_indent=later,
            break_on_hyphens=False,
            max_lines=rows,
            placeholder=" ...",
        )
        if all(display_width(line) <= COLUMNS for line in lines):
            break
    return [line.replace(NO_BREAK, " ") for line in lines]


def _keep_end(lead: str, path: str) -> str:
    """One row, with the file's name and its line number."""
    whole = end = inert(path)
    while display_width(f"{lead}...{end}") > COLUMNS:
        end = end[-min(COLUMNS, len(end) - 1) :]
    return f"{lead}{'...' * (end != whole)}{end}"


def _rows(lines: list[str]) -> int:
    """The terminal wraps a longer line."""
    return sum(max(1, math.ceil(display_width(line) / COLUMNS)) for line in lines)
