"""Times the steps: the timer, the device's times, and the sums over the run."""
