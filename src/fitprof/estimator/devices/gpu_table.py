"""The table of GPUs: `gpus.csv`, after the user's own rows."""

import csv
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from fitprof.costs.matrix import MATRIX

VARIABLE = "FITPROF_GPUS"  # the path of the user's file
_AMD = r"\b(AMD|Instinct|Radeon|MI\d)"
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
        reader = csv.DictReader(file, restkey="a cell without a heading", skipinitialspace=True)
        for cells in reader:
            try:
                given = {key: cell for key, cell in cells.items() if cell}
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
        raise ValueError(
            f"the table of GPUs {path}, which {VARIABLE} names, cannot be read: {error}"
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


def named(name: object) -> Datasheet:
    rows = known()
    found = (row for row in rows if isinstance(name, str) and row.name.lower() == name.lower())
    if (row := next(found, None)) is None:
        names = ", ".join(dict.fromkeys(row.name for row in rows))
        raise ValueError(
            f"unknown GPU {name!r}; the known ones are {names}. "
            f"A file that {VARIABLE} names can add more"
        )
    return row
