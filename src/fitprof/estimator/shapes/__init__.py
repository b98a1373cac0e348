"""The run on shapes: a step on tensors that have no memory."""
