"""How fitprof's own annotations begin."""

PHASE_ANNOTATION = "[phase] "
MODULE_ANNOTATION = "[module] "
STEP_ANNOTATION = "ProfilerStep#"
RECORDING_ANNOTATION = "[recording begins]"  # a window that was paused has several
