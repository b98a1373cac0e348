"""What the exception that ends a run says about it."""

import sys


def is_pruning(error: BaseException | None) -> bool:
    """Optuna raises this to stop a trial that is not promising, which is a normal ending."""
    return isinstance(error, getattr(sys.modules.get("optuna.exceptions"), "TrialPruned", ()))


def status_after(error: BaseException | None) -> str:
    if error is None or is_pruning(error):
        return "finished"
    return "killed" if isinstance(error, KeyboardInterrupt | SystemExit) else "failed"
