"""The rule about how often a job that has failed saves a checkpoint."""

from fitprof.analysis.findings.finding import FAULT, LEAST_SHARE, TIP, Finding, Kind
from fitprof.analysis.findings.options import option
from fitprof.analysis.restarts import checkpoint_interval
from fitprof.analysis.units import plural, seconds
from fitprof.record.parts import Record, Steps

_FAR_OFF = 1.5  # the loss is flat around the best interval
_KNOWN_RATE = 3  # failures


def checkpoints_against_failures(record: Record, steps: Steps) -> Finding | None:
    found = checkpoint_interval(record.attempts)
    if found is None or 1 / _FAR_OFF < found.now_s / found.best_s < _FAR_OFF:
        return None
    evidence = (
        f"The job has lost work to {plural(found.failures, 'failure')} in "
        f"{seconds(found.failures * found.between_failures_s)} of training. It saves every "
        f"{seconds(found.now_s)}, and a checkpoint takes {seconds(found.save_s)}."
    )
    evidence += " So few failures give only a rough rate." * (found.failures < _KNOWN_RATE)
    update_ms = steps.total_ms * (record.setup.accumulate_grad_batches or 1)
    updates = max(1, int(float(f"{1000 * found.best_s / update_ms:.2g}")))
    advice = (
        f"Save a checkpoint about every {seconds(found.best_s)}: "
        f"{option(record.setup, 'save every', updates)}."
    )
    saved = min(1.0, found.lost_share(found.now_s) - found.lost_share(found.best_s))
    kind: Kind = FAULT if found.failures >= _KNOWN_RATE and saved >= LEAST_SHARE else TIP
    gain_ms = saved * steps.total_ms
    return Finding("checkpoint_interval", evidence, advice, gain_ms, None, kind, gain_ms)
