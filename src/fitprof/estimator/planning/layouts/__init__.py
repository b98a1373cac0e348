"""Divides a tape among the ranks of a model-parallel job, by the way its data flows."""
