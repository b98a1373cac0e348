"""Links the attempts of a job that was resumed. Nothing of it is in the checkpoint."""
