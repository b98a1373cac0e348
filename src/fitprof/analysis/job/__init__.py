"""The ranks of a job together: their collectives matched, and who waits for whom."""
