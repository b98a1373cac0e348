"""How fitprof's own annotations begin."""

PHASE_ANNOTATION = "[phase] "
BOTH_PASSES = "forward and backward"  # one phase, where the second begins inside an operator
MODULE_ANNOTATION = "[module] "
STEP_ANNOTATION = "ProfilerStep#"
# It marks a trace as fitprof's, and stands again where memory may have been freed unseen.
RECORDING_ANNOTATION = "[recording begins]"
