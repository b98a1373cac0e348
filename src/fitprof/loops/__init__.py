"""What each framework's loop means. Only these modules know a Trainer."""
