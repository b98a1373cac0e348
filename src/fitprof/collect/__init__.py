"""Collectors: each measures one thing about a running job."""
