"""What a run measured, as plain data, and its file format."""
