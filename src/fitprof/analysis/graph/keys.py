"""The keys of `StepGraph.replays`, besides the roles' names. Stored records hold them."""

from fitprof.record.graph import Site

SYNCS, OWN_SYNCS = "syncs", "syncs with a line"


def phase(name: str) -> str:
    return f"phase {name}"


def line(where: str | None) -> str:
    return f"line {where}"


def sync(where: str | None) -> str:
    return f"sync {where}"


def function(where: str, site: Site) -> str:
    return f"function {where.rpartition(':')[0]}:{site.function}"


def loop(function_key: str) -> str:
    return f"loop in {function_key}"


def operator(origin: str) -> str:
    return f"operator {origin}"
