"""What the training process and its MLflow helper tell each other about a run, in lines of JSON."""

from msgspec import Struct

from fitprof.record.parts import Record, Tracking
from fitprof.record.storage import encode
from fitprof.tracking.destination import Destination
from fitprof.tracking.store import TIMEOUT_S

STALL_S = 2 * TIMEOUT_S + 2.0


class Open(Struct, tag=True):
    """Asks for the run to be found or created."""

    destination: Destination
    record: Record
    below: str | None  # the artifact folder of the fit that this evaluation follows
    variables: list[tuple[bytes, bytes]]
    folder: bytes  # the working folder
    low_priority: bool  # for importing MLflow and creating a store
    run_folder: bytes | None = None  # whose live file it follows until the run is closed


class Log(Struct, tag=True):
    """Asks for one point of the series to be logged."""

    values: dict[str, float]
    timestamp_ms: int
    step: int


class SendParams(Struct, tag=True):
    """Asks for a record's params to be logged."""

    record: Record


class SendFiles(Struct, tag=True):
    """Asks for those of a folder's files that match a pattern to be uploaded midway."""

    folder: str
    pattern: str


class Update(Struct, tag=True):
    """Asks for the summary so far and the files to be sent."""

    record: Record
    folder: str | None


class Close(Struct, tag=True):
    """Asks for the summary and the files to be sent, and the run to be ended."""

    record: Record
    folder: str | None


Request = Open | Log | SendParams | SendFiles | Update | Close


class Status(Struct):
    """The helper's answer, which is a sign of progress. The first says that it has started."""

    tracking: Tracking
    tried: bool = False  # to open the run
    problem: str | None = None  # the first thing that went wrong
    uploading: str = ""
    timeout_s: float = STALL_S  # how long the next sign may take
    all_arrived: bool | None = None  # None until it has ended


def line(message: Request | Status) -> bytes:
    return encode(message) + b"\n"
