"""The `fitprof` command, which reads results."""
