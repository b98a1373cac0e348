"""The summary that a run prints at its end."""

import copy
import math
import random
import re
import shlex
import unicodedata
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

import fitprof
from fitprof.record.parts import Cores, Garbage, Rank
from fitprof.render import verdict
from fitprof.render.brief import brief, one_line
from tests.analysis.test_findings import PLANTED, line, with_parts
from tests.cli.test_commands import call
from tests.records import simulated
from tests.training import At, fit, loader

PIECES = ("word ", "a/long/path", "x" * 90, "漢字", "\n", "\t", "\x1b[31m", "\u2028", " ", "-")


def rows(text):
    """In a terminal of 80 columns."""
    widths = (
        sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in each)
        for each in text.splitlines()
    )
    return sum(max(1, math.ceil(width / 80)) for width in widths)


def flat(text):
    return " ".join(text.split())


def any_text(chance):
    return "w" + "".join(chance.choices(PIECES, k=chance.choice((1, 5, 20, 200))))


def any_run(chance):
    """A planted fault or none, with any number of others, and any ending."""
    planted = chance.choice([*PLANTED, None, None, None, None])
    run = copy.copy(PLANTED[planted][0]) if planted else simulated()
    run.setup, run.steps, run.totals = map(replace, (run.setup, run.steps, run.totals))
    place = {"file": f"/{any_text(chance)}/train.py", "source": any_text(chance)}
    lines = [replace(line(40), phase=phase, **place) for phase in ("loader", "forward")]
    changes = [
        (run, "lines", lines),
        (run, "cores", Cores(busy_share=0.5, waiting_threads=0.5, throttled_cores=0)),
        (run, "garbage", Garbage(ms=12, called_ms=0, longest_ms=20)),
        (run, "debug_modes", ["anomaly detection"]),
        (run, "padding", 0.5),
        (run, "ranks", [Rank(rank=rank, steps=run.steps) for rank in range(300)]),
        (run, "hang", any_text(chance)),
        (run, "stage", "validate"),
        (run, "steps", None),
        (run.steps, "hooks_ms", {any_text(chance): 45}),
        (run.steps, "tokens", 1e9),
        (run.setup, "world_size", 100_000),
        (run.setup, "iterable_dataset", True),
        (run.setup, "device_type", chance.choice(("cpu", "mps"))),
        (run.totals, "steps", 10**9),
        (run.totals, "steps_s", 9.0),
    ]
    for owner, name, value in changes:
        if chance.random() < 0.3:
            setattr(owner, name, value)
    run.status = chance.choice(("finished", "finished", "failed", "killed", "running"))
    run.error = None if run.status == "finished" else f"Error: {any_text(chance)}"
    run.notes = [f"{n} {any_text(chance)}" for n in range(chance.choice((0, 1, 2, 40)))]
    run.note_kinds = ["run"] * len(run.notes)
    return run


def test_any_run_fits_17_rows_and_accounts_for_every_finding_and_note():
    chance, longest = random.Random(0), 0
    for _ in range(300):
        run, command, folder = any_run(chance), any_text(chance), f"/{any_text(chance)}"
        text, found = brief(run, command, folder), run.findings()
        longest = max(longest, rows(text))
        assert rows(text) <= 17 and text.replace("\n", "").isprintable(), text
        omitted = "".join(re.findall("^Omitted.*", text, re.MULTILINE))
        faulty = bool(found) and found[0].kind == "fault"
        is_verdict = faulty and run.status != "failed" and not run.hang
        listed = text.count("\nAlso: ") + text.count("\nTip: ")
        shown = {"finding": is_verdict + listed, "note": text.count("\nNote ")}
        for noun, total in (("finding", found), ("note", run.notes)):
            counted = sum(map(int, re.findall(rf"(\d+) (?:more )?{noun}", omitted)))
            assert shown[noun] + counted == len(total), text
        assert not found or "\n  Fix: " in text
        assert not (found and found[0].where) or "train.py:7" in text, text
        assert run.status == "failed" or verdict.headline(run, found) in flat(text), text
        figures = re.search("^Step .*?^Memory [^\n]*", text, re.MULTILINE | re.DOTALL)[0]
        assert "..." not in figures and "\nMore " in text, text
        single = one_line(run, folder)
        assert single.startswith("fitprof verdict: ") and single.isprintable()
    assert longest == 17


def test_it_has_the_cause_its_line_the_fix_and_the_figures():
    slow = replace(line(300), phase="loader", source="decode(x)")
    run = with_parts(simulated(loader=301), lines=[slow], padding=0.9)
    text = flat(brief(run, "python train.py", "logs/a b"))
    for words in (
        "fitprof verdict: training waits for the data loader (loader_bound) The data loader takes",
        "train.py:7 in step (`decode(x)`)",
        "Fix: Try num_workers=4",
        "Also: much of each batch is padding (padding)",
        "Step 400 ms (median 400 ms): loader 75%, transfer 0.2%, forward 7.5%, backward 15%,",
        "Run 200 steps in 80 s",
        "Speed 80 samples/s, FLOP/s unknown",
        "tensors unknown",
        "fitprof tune -- python train.py",
        "fitprof show 'logs/a b'",
    ):
        assert words in text


def test_a_later_finding_names_its_line_in_its_title():
    run = with_parts(simulated(loader=301, forward=200), lines=[line(150)])
    assert "\nAlso: one line of your code is slow (slow_line), at train.py:7\n" in brief(
        run, "", ""
    )


def test_a_run_prints_no_routine_note_and_a_command_that_shows_the_rest(capsys, monkeypatch):
    monkeypatch.setenv("PWD", str(Path.cwd()))
    callback = fit(verbose=True, lines=False)  # its steps can be too quick to sample, with a note
    printed = capsys.readouterr().out
    assert callback.profile.notes and "\nNote " not in printed and " note" not in printed
    assert len(printed.splitlines()) <= 25
    *_, folder = shlex.split(re.search("fitprof show .*", printed)[0])
    assert folder.startswith("fitprof_logs/")
    assert all(flat(note) in flat(call("show", folder)) for note in callback.profile.notes)
    monkeypatch.setenv("PWD", "/")  # as after a chdir in the script
    assert str(callback.run_dir) in brief(callback.profile, None, str(callback.run_dir))


def test_a_plain_loop_prints_none_of_the_notes_that_every_plain_loop_has(capsys):
    model = torch.nn.Linear(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with fitprof.Profiler(model, optimizer, mlflow=False, lines=False) as profiler:
        for batch, _ in profiler.steps(loader()):
            model(batch).sum().backward()
            optimizer.step()
    printed = capsys.readouterr().out
    assert {"steps", "estimate"} <= set(profiler.profile.note_kinds)
    assert "\nNote " not in printed and " note" not in printed


def test_a_part_that_failed_is_never_taken_for_routine(monkeypatch, capsys):
    monkeypatch.setattr("fitprof.collect.limits.Limits", None)
    with pytest.warns(UserWarning, match="failed"):
        fit(strict=False, lines=False, verbose=True)
    assert "limits failed" in flat(capsys.readouterr().out)


def test_a_study_prints_one_summary_and_then_a_line_for_each_fit(capsys):
    def trial():
        return fit(data=loader(8), verbose=True, trace=False)

    first, *later = [trial() for _ in range(4)]
    printed = capsys.readouterr().out.splitlines()
    assert sum(line.startswith("Step ") for line in printed) == 1
    assert printed[-4] == f"Report: {first.run_dir / 'report.html'}"
    for text, callback in zip(printed[-3:], later):
        assert text.startswith("fitprof verdict: ") and text.endswith(callback.run_dir.name)
    trial()  # from another line, so it is none of the study's
    assert "\nStep " in capsys.readouterr().out


def test_no_note_repeats_the_error_or_what_the_user_switched_off(capsys):
    with pytest.raises(ZeroDivisionError):
        fit(others=[At(9, lambda: 1 / 0)], verbose=True, trace=False, estimate=False, modules=False)
    printed = capsys.readouterr().out
    assert printed.count("ZeroDivisionError") == 1 and "=False" not in printed


def test_one_line_has_the_verdict_the_step_and_the_folder():
    assert one_line(simulated(), "logs/a") == "fitprof verdict: healthy; step 100 ms; logs/a"
    killed = with_parts(simulated(loader=101), status="killed")
    assert one_line(killed, None).endswith("(loader_bound); killed; step 200 ms")
    assert one_line(replace(killed, steps=None), None).count("unknown") == 2


def test_a_study_with_a_folder_for_each_trial_prints_few_summaries(capsys, monkeypatch):
    for _ in range(7):
        Path("trial").mkdir(), monkeypatch.chdir("trial")
        fit(data=loader(3), verbose=True, trace=False, estimate=False)
    printed = capsys.readouterr().out
    assert (printed.count("fitprof verdict: "), printed.count("\nStep ")) == (7, 5)


def test_a_finding_without_room_for_its_details_is_still_named():
    slow = replace(line(300), phase="loader", source="decode(x)" * 20)
    run = with_parts(
        simulated(loader=301), lines=[slow], padding=0.9, debug_modes=["anomaly detection"]
    )
    text = brief(run, "python train.py", "logs/a")
    assert [each.id for each in run.findings() if f"({each.id})" not in text] == []
    assert len(run.findings()) == 3 > text.count("Fix: ")
