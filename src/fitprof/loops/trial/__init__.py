"""What a trial of `fitprof tune` does inside the user's script, for each kind of loop."""
