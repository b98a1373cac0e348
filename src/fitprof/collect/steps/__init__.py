"""What a step is made of, for collectors and the timer alike: its slots, batch and clock."""
