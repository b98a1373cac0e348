"""Runs the user's code in a forked child that can change nothing outside itself."""
