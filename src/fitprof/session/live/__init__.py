"""What a job shows of itself while it runs, and what it does when it is asked."""
