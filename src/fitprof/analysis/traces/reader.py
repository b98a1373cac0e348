"""Streams the events of a Chrome-format trace, a block at a time, in bounded memory."""

import codecs
import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec
from msgspec import Raw, Struct, field

from fitprof.analysis.traces.repair import repair
from fitprof.record.storage import InputError

BLOCK_BYTES = 1 << 19  # small enough to stay in the cache through every pass
MAX_UNPACKED_BYTES = 16 << 30
MAX_PIECE_BYTES = 64 << 20  # one event, or all that stands before or after the events
MAX_NESTING = 200

_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_BETWEEN_EVENTS = re.compile(rb"\}\s*,\s*(?=\{)")
_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"')
_BRACKETS = bytes.maketrans(b"[]{}", b"()()")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))

T = TypeVar("T")
Id = int | float | str | None


class Args(Struct, gc=False):
    """Those arguments of an event that the analysis reads."""

    external_id: Id = field(name="External id", default=None)
    old_external_id: Id = field(name="external id", default=None)
    size: int | None = field(name="Bytes", default=None)
    address: Id = field(name="Addr", default=None)
    device_type: int | None = field(name="Device Type", default=None)
    device_id: Id = field(name="Device Id", default=None)
    allocated: int | None = field(name="Total Allocated", default=None)
    reserved: Id = field(name="Total Reserved", default=None)
    correlation: Id = None
    sequence: Id = field(name="Sequence number", default=None)
    collective: Any = field(name="Collective name", default=None)
    dtype: Any = None
    elements_in: Any = field(name="In msg nelems", default=None)
    elements_out: Any = field(name="Out msg nelems", default=None)
    group: Any = field(name="Process Group Name", default=None)
    group_size: Any = field(name="Group size", default=None)
    group_ranks: Any = field(name="Process Group Ranks", default=None)
    group_sequence: Any = field(name="Seq", default=None)
    group_rank: Any = field(name="Rank", default=None)
    sender: Any = field(name="Src Rank", default=None)
    receiver: Any = field(name="Dst Rank", default=None)
    sites: Any = None  # these four are fitprof's, for a line
    calls: Id = None
    entry: Any = None
    loop: Any = None


class Event(Struct, gc=False):
    """One event of a Chrome-format trace."""

    ph: str = ""
    cat: str | None = None
    name: Id = ""
    pid: Id = None
    tid: Id = None
    ts: float | None = None
    dur: float | None = None
    args: Args | None = None


class _Document(Struct):
    """A whole trace file."""

    events: list[Event] = field(name="traceEvents")
    devices: Any = field(name="deviceProperties", default=None)
    distributed: Any = field(name="distributedInfo", default=None)
    host: Any = field(name="host_name", default=None)
    base_ns: Any = field(name="baseTimeNanoseconds", default=None)


class ArgsWithInputs(Args, gc=False):
    """An event's arguments, with the operator's inputs left undecoded."""

    dims: Raw = field(name="Input Dims", default=Raw())
    types: Raw = field(name="Input type", default=Raw())
    values: Raw = field(name="Concrete Inputs", default=Raw())


class _EventWithInputs(Event, gc=False):
    """An event that keeps its operator's inputs."""

    args: ArgsWithInputs | None = None


class _DocumentWithInputs(_Document):
    """A trace file whose events keep their inputs."""

    events: list[_EventWithInputs] = field(name="traceEvents")  # type: ignore[assignment]


# Not strict, so that numbers written as strings are read too.
_EVENTS = msgspec.json.Decoder(list[Event], strict=False)
_DOCUMENT = msgspec.json.Decoder(_Document, strict=False)
_WITH_INPUTS: tuple[Any, Any] = (
    msgspec.json.Decoder(list[_EventWithInputs], strict=False),
    msgspec.json.Decoder(_DocumentWithInputs, strict=False),
)


def whole_number(value: object) -> int | None:
    """Of a count or an id, which a trace may also hold as text."""
    value = int(value) if isinstance(value, str) and re.fullmatch("[0-9]{1,19}", value) else value
    return value if type(value) is int and 0 <= value < 1 << 63 else None


class TraceReader:
    """Reads a trace as lists of events. What its header says is known once that is done."""

    def __init__(
        self, path: Path, progress: Callable[[int], None] | None = None, with_inputs: bool = False
    ) -> None:
        self.path, self.with_inputs = path, with_inputs
        self._of_events: msgspec.json.Decoder[list[Event]]
        self._of_document: msgspec.json.Decoder[_Document]
        self._of_events, self._of_document = _WITH_INPUTS if with_inputs else (_EVENTS, _DOCUMENT)
        self.device: dict[str, Any] = {}
        self.distributed: dict[str, Any] = {}
        self.host: str | None = None
        self.rank, self.base_us = 0, 0.0
        self._progress = progress

    def __iter__(self) -> Iterator[list[Event]]:
        try:
            with self.path.open("rb") as file:
                yield from self._events(self._blocks(file))
        except EOFError:
            raise self._refusal("is truncated: its gzip stream ends early") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise self._refusal(f"is damaged: it cannot be unpacked ({error})") from None
        except OSError as error:
            raise self._refusal(f"cannot be read: {error.strerror}") from None
        except RecursionError:
            raise self._too_deep() from None
        except msgspec.ValidationError as error:
            raise self._refusal(f"is not a torch.profiler trace: {error}") from None
        except msgspec.DecodeError as error:
            cause = "is truncated" if "truncated" in str(error) else "is not valid JSON"
            raise self._refusal(f"{cause}: {re.sub(r' .byte .*', '', str(error))}") from None

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"{self.path} {cause}")

    def _too_deep(self) -> InputError:
        return self._refusal(f"is nested deeper than the limit of {MAX_NESTING} levels")

    def _blocks(self, file: BinaryIO) -> Iterator[bytes]:
        packed = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        stream = gzip.GzipFile(fileobj=file) if packed else file
        unpacked = 0
        while block := stream.read(BLOCK_BYTES):
            unpacked += len(block)
            if unpacked > MAX_UNPACKED_BYTES:
                raise self._refusal(f"unpacks past the limit of {MAX_UNPACKED_BYTES >> 30} GiB")
            if self._progress:
                self._progress(file.tell())
            yield block

    def _extend(self, pending: bytes, block: bytes) -> bytes:
        if len(pending) > MAX_PIECE_BYTES:
            raise self._refusal(
                f"is not a torch.profiler trace: it unpacks to a stretch without a whole event "
                f"that is past the size limit of {MAX_PIECE_BYTES >> 20} MiB"
            )
        return pending + block

    def _events(self, blocks: Iterator[bytes]) -> Iterator[list[Event]]:
        opening, pending = self._open_array(blocks)
        for block in blocks:
            events, pending = self._whole_events(pending)
            yield events
            pending = self._extend(pending, block)
        if opening == b"[":
            yield self._decode(self._of_events, opening + pending)
            return
        document = self._decode(self._of_document, opening + pending)
        if isinstance(document.devices, list) and document.devices:
            self.device = document.devices[0] if isinstance(document.devices[0], dict) else {}
        if isinstance(document.distributed, dict):
            self.distributed = document.distributed
            self.rank = whole_number(self.distributed.get("rank")) or 0
        self.host = document.host if isinstance(document.host, str) else None
        self.base_us = (whole_number(document.base_ns) or 0) / 1000
        yield document.events

    def _open_array(self, blocks: Iterator[bytes]) -> tuple[bytes, bytes]:
        """Splits the start of the file at the bracket that opens the events."""
        head = b""
        for block in blocks:
            head = self._extend(head, block).removeprefix(codecs.BOM_UTF8)
            first = head.lstrip()[:1]
            if first == b"[":
                return first, head.lstrip()[1:]
            if first not in (b"{", b""):
                raise self._refusal("is not a torch.profiler trace: it is not JSON in UTF-8")
            for match in _EVENTS_KEY.finditer(head):
                outline = _STRING.sub(b"", head[: match.end()]).translate(_BRACKETS, _NOT_BRACKETS)
                if outline.count(b"(") - outline.count(b")") == 2:  # at the top level
                    return head[: match.end()], head[match.end() :]
        if not head.strip():
            raise self._refusal("is empty")
        return head, b""  # decoding it names what is wrong

    def _whole_events(self, pending: bytes) -> tuple[list[Event], bytes]:
        """Decodes up to a late boundary between two events.

        A boundary is found by its looks, so it may lie inside a string or a nested value. The
        decoder then runs out of input, and earlier ones are tried at doubling distances.
        """
        cuts = list(_BETWEEN_EVENTS.finditer(pending, max(0, len(pending) - (8 << 10))))
        cuts = cuts or list(_BETWEEN_EVENTS.finditer(pending))
        back = 1
        while back <= len(cuts):
            cut = cuts[-back]
            try:
                events = self._decode(self._of_events, b"[" + pending[: cut.start() + 1] + b"]")
            except msgspec.DecodeError as error:
                past_the_events = "trailing" in str(error)
                if not past_the_events and "truncated" not in str(error):
                    raise
                back += max(1, back // 2)
            else:
                return events, pending[cut.end() :]
        return [], pending

    def _decode(self, decoder: msgspec.json.Decoder[T], data: bytes) -> T:
        run = b"(" * MAX_NESTING
        if run in data.translate(_BRACKETS, _NOT_BRACKETS):
            outline = _STRING.sub(b"", data).partition(b'"')[0]
            if run in outline.translate(_BRACKETS, _NOT_BRACKETS):
                raise self._too_deep()
        try:
            return decoder.decode(data)
        except (msgspec.DecodeError, UnicodeError) as error:
            if isinstance(error, msgspec.ValidationError) or "truncated" in str(error):
                raise
            return decoder.decode(repair(data))
