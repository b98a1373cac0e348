"""The time of each module, forward and backward."""
