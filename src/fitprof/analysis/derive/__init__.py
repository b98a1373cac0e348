"""Pure functions that turn a run's measurements into its record."""
