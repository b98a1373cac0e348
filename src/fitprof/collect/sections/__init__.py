"""The time of the user's named sections and of a data set's transforms."""
