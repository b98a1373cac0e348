"""The adapter for Lightning's Trainer."""
