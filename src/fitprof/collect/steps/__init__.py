"""The time of each step, split into its phases."""
