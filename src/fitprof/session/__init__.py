"""One profiled fit or evaluation: wires the collectors to a Trainer and delivers the result."""
