"""The step graph of a trace: who owns each moment of a step, and what waits for what."""
