"""What each operator costs, for runs on shapes and for traces. Only `users` needs torch."""
