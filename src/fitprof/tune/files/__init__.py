"""Keeps trials from changing the user's files: by an overlay, or else by stopping them."""
