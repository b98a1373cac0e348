"""What a step will cost, from a run on shapes alone."""
