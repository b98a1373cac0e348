"""The prefixes of fitprof's trace annotations, and the notes for what a trace lacks."""

import re

PHASE_ANNOTATION = "[phase] "
BOTH_PASSES = "forward and backward"  # one phase, where the second begins inside an operator
MODULE_ANNOTATION = "[module] "
STEP_ANNOTATION = "ProfilerStep#"
LOADER_ANNOTATION = "enumerate(DataLoader)"
# It marks a trace as fitprof's, and stands again where memory may have been freed unseen.
RECORDING_ANNOTATION = "[recording begins]"
# The events that fitprof adds to a trace: the user's lines, and nodes of the backward pass.
LINE_CATEGORY, NODE_CATEGORY = "user_line", "autograd_node"
NO_LINE = "[library code]"
UNUSED_NODE, PARTLY_UNUSED_NODE = "[unused gradients]", "[unused gradient of a weight]"
OWN_ANNOTATION = "[fitprof]"  # its work inside a traced step
GPU_IDLE, NO_OPERATOR = "GPU idle", "no operator"  # a timeline's lane of gaps
GRAPH_STEPS = 3  # the first of a trace, which make its step graph
BACKWARD_NODE = "autograd::engine::evaluate_function: "
# Where an exported file's list of events ends.
EVENTS_END = re.compile(rb'\]\s*(,\s*"\w+"\s*:\s*("[^"]*"|[\d.]+)\s*)*\}\s*$')
TAIL_BYTES = 1 << 16

NO_GRAPH = "The trace has no step graph, so it names no slow operator"
NO_KERNELS = (
    "The trace of this GPU run has no kernels, so the device's figures are absent. If CUDA was "
    "among its activities, CUPTI, the tracing library, has failed. The likely causes are another "
    "profiler that holds it, such as Nsight; WSL; a conda build or a driver that does not match "
    "torch's CUPTI; and missing permissions. KINETO_LOG_LEVEL=2 in the environment shows its error."
)
