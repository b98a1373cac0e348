"""Traces of a few steps, recorded with torch.profiler."""
