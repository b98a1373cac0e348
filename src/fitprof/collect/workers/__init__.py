"""A thread in each loader worker, which shows its lines and its stacks when it is asked."""
