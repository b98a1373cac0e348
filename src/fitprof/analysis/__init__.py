"""Pure functions from records and traces to figures and advice."""
