"""Holds fitprof's first finding against the known cause of each slow run in a folder.

    python -m benchmarks.slow_runs.score FOLDER_OR_FILES

A finding is right if it points at a line that ends in `# cause`, or has one of the case's WORDS.
Its expected saving is held against a stopwatch on the fixed twin, which must have no fault. A case
without WORDS is a sound run, and is only checked for faults.
"""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.common import judge, show

PAIRS, CLOSE = 2, 0.25


def watched(file, how, twin):
    command = [sys.executable, "-m", "benchmarks.slow_runs.watch", file, how, twin]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    if "\nRESULT " not in done.stdout:
        sys.exit(f"{file} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.rpartition("\nRESULT ")[2].partition("\n")[0])


def words_of(file):
    values = (n for n in ast.parse(file.read_text()).body if isinstance(n, ast.Assign))
    return next(
        (ast.literal_eval(n.value) for n in values if ast.unparse(n).startswith("WORDS")), ()
    )


def names_cause(finding, file):
    text = " ".join(str(finding[key]) for key in ("id", "evidence", "advice", "where"))
    lines = enumerate(file.read_text().splitlines(), 1)
    places = [rf"{re.escape(file.name)}:{n}\b" for n, line in lines if line.endswith("# cause")]
    plain = text.replace(file.name, "").lower()
    return any(re.search(p, text) for p in places) or any(w in plain for w in words_of(file))


def saved_ms(file, step_ms):
    """Of a step that takes `step_ms`: the machine's speed drifts between runs, but not shares."""
    runs = [
        [watched(file, "stopwatch", t)["step_ms"] for t in ("slow", "fixed")] for _ in range(PAIRS)
    ]
    slow_ms, fixed_ms = map(min, zip(*runs))
    return step_ms * (1 - fixed_ms / slow_ms)


def scored(file):
    faults = [f for f in watched(file, "fitprof", "fixed")["findings"] if f["kind"] == "fault"]
    slow = watched(file, "fitprof", "slow") if words_of(file) else {"findings": []}
    first = next(iter(slow["findings"]), None)
    right = bool(first) and names_cause(first, file)
    expected_ms = first["expected_ms"] if right else None
    real_ms = expected_ms and saved_ms(file, slow["step_ms"])
    print(file.stem, right, real_ms, first, faults, sep="\n  ", file=sys.stderr, flush=True)
    return file.stem, first and first["id"], right, expected_ms, real_ms, [f["id"] for f in faults]


def main(*paths):
    files = [f for p in map(Path, paths) for f in (sorted(p.glob("*.py")) if p.is_dir() else [p])]
    rows = list(map(scored, files))
    headers = ["job", "first finding", "right", "expected, ms", "saved, ms", "faults when sound"]
    cells = [[f"{c:.1f}" if isinstance(c, float) else str(c or "") for c in row] for row in rows]
    show("Slow runs", headers, cells)
    slow, right = sum(bool(words_of(f)) for f in files), sum(row[2] for row in rows)
    close = [abs(row[3] - row[4]) <= CLOSE * row[4] for row in rows if row[3]]
    false = sum(bool(row[5]) for row in rows)
    print(f"right: {right} of {slow}; close: {sum(close)} of {len(close)}; false: {false}")
    if slow:
        judge("16 of 20 causes come first", right >= 0.8 * slow)
    if close:
        judge("8 of 10 expected savings are within 25%", sum(close) >= 0.8 * len(close))
    judge("at most one of 20 sound runs has a fault", false <= len(rows) / 20)


if __name__ == "__main__":
    main(*sys.argv[1:])
