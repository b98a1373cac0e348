"""The table of GPUs: `gpus.csv`, after the user's own rows."""

import csv
import functools
import os
import re
from collections.abc import Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import Annotated

import msgspec

from fitprof.costs.matrix import MATRIX

VARIABLE = "FITPROF_GPUS"  # the path of the user's file
_AMD = r"\b(AMD|Instinct|Radeon|MI\d)"
_NO_HEADER = (
    "its first line must name each column once, `name` among them, with commas between them. "
    'Save it as "CSV UTF-8 (comma delimited)", with points in its numbers'
)
_Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e9)]
_Count = Annotated[int, msgspec.Meta(gt=0)]


class Datasheet(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """One row, whose columns are these fields. Peaks are dense, with float32 accumulation."""

    name: str
    match: str | None = None  # a regex for the name that torch gives the device; else `name`
    memory_gib: _Positive  # as torch reports it
    capability: Annotated[str, msgspec.Meta(pattern=r"^\d+\.\d$")]
    multiprocessors: _Count
    float32_tflops: _Positive
    tf32_tflops: _Positive | None = None
    half_tflops: _Positive
    # The rates of a large matmul. Without them, a plan takes 72% of the peak.
    measured_float32_tflops: _Positive | None = None
    measured_half_tflops: _Positive | None = None
    memory_gb_per_s: _Positive
    link_gb_per_s: _Positive = 31  # within a node, in one direction: PCIe 4
    network_gb_per_s: _Positive = 1.5625  # for each GPU: 100 Gbit/s for a node of eight
    gpus_per_node: _Count = 8

    @property
    def generation(self) -> tuple[int, int]:
        major, minor = self.capability.split(".")
        return int(major), int(minor)

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * (1 << 30))

    @property
    def on_pcie(self) -> bool:
        return self.link_gb_per_s <= 64  # the rate of PCIe 5

    def takes_tf32(self, family: str) -> bool:
        """AMD's convolutions and recurrent layers ignore the flag, which reads as on there too."""
        return family == MATRIX or not re.search(_AMD, f"{self.name} {self.match}", re.IGNORECASE)

    def peak(self, dtype: str, tf32: bool) -> float | None:
        """FLOP/s of matmuls in that type. None if the row lacks it."""
        if dtype == "float32":
            return 1e12 * (self.tf32_tflops if tf32 and self.tf32_tflops else self.float32_tflops)
        has_type = dtype == "float16" or (dtype == "bfloat16" and self.generation[0] >= 8)
        return 1e12 * self.half_tflops if has_type else None


def _rows(path: Path) -> Iterator[Datasheet]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.reader(file, skipinitialspace=True)
        lines = filter(any, ([cell.strip() for cell in line] for line in reader))
        header = [name.lower() for name in next(lines, [])]
        if "name" not in header or any(header.count(name) > 1 for name in header if name):
            raise ValueError(_NO_HEADER)
        for cells in lines:
            try:
                named = zip(chain(header, repeat("")), cells)
                given = {key or "a cell without a heading": cell for key, cell in named if cell}
                if given.get("capability", "").isdecimal():  # a spreadsheet drops the ".0"
                    given["capability"] += ".0"
                row = msgspec.convert(given, Datasheet, strict=False)
                re.compile(row.match or "")
            except (msgspec.ValidationError, re.error) as error:
                raise ValueError(f"line {reader.line_num}: {error}") from None
            yield row


@functools.cache
def shipped() -> tuple[Datasheet, ...]:
    return tuple(_rows(Path(__file__).with_name("gpus.csv")))


def known() -> tuple[Datasheet, ...]:
    """The user's rows come first, and so replace shipped ones of the same name."""
    path = os.environ.get(VARIABLE)
    try:
        own = tuple(_rows(Path(path))) if path else ()
    except (OSError, ValueError, csv.Error) as error:
        cause = 'it is not UTF-8 text. Save it as "CSV UTF-8"'
        raise ValueError(
            f"the table of GPUs {path}, which {VARIABLE} names, cannot be read: "
            f"{cause if isinstance(error, UnicodeError) else error}"
        ) from None
    return (*own, *shipped())


def _matching(rows: tuple[Datasheet, ...], device_name: str) -> Datasheet | None:
    for row in rows if "MIG" not in device_name else ():
        pattern = row.match or re.escape(row.name)
        if re.search(rf"\b(?:{pattern})(?!\w)", device_name, re.IGNORECASE):
            return row
    return None


def of_device(device_name: str) -> Datasheet | None:
    """By torch's name for it. None for an unknown GPU, or a MIG slice.

    A run goes on without a file of the user's that cannot be read. `known` says what is wrong.
    """
    try:
        rows = known()
    except ValueError:
        rows = shipped()
    return _matching(rows, device_name)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", re.sub(r"(?<=sxm)\d|(?<=rtx)(?=\d)", " ", name.lower())))


def _abbreviated(rows: tuple[Datasheet, ...], name: str) -> Datasheet | None:
    """By some of its words, of which one is the model's. Clouds rent the largest SXM one."""
    words = _words(name) - {"nvidia", "amd"}
    if not any(re.search(r"\d", word) and not word.endswith("gb") for word in words):
        return None
    found = (row for row in rows if words <= _words(row.name))
    return max(found, key=lambda row: ("SXM" in row.name, row.memory_gib), default=None)


def named(name: object) -> Datasheet:
    rows, text = known(), name.strip() if isinstance(name, str) else ""
    row = next((row for row in rows if row.name.lower() == text.lower()), None)
    if (row := row or _abbreviated(rows, text)) is None:
        names = ", ".join(dict.fromkeys(row.name for row in rows))
        raise ValueError(
            f"unknown GPU {name!r}; the known ones are {names}. "
            f"A file that {VARIABLE} names can add more"
        )
    return row
