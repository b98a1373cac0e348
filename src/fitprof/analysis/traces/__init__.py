"""Reading torch.profiler traces, without torch."""
