"""Who holds the memory: in a recorded step, as it grows, and when it runs out."""
