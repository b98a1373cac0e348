"""The FLOPs of real steps: the estimate's audit, its stand-in, and FLOP/s."""
