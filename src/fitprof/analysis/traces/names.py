"""How fitprof's own annotations begin."""

PHASE_ANNOTATION = "[phase] "
MODULE_ANNOTATION = "[module] "
