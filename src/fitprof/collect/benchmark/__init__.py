"""The time of the model and of the loader, each alone."""
