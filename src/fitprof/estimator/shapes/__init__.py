"""The run on shapes: a step on fake tensors, which have no memory."""
