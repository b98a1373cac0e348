"""One profiled run: its events, its list of collectors, its ranks and its output."""
