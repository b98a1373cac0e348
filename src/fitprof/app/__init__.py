"""`fitprof-train`: the Hydra program, with its sample models and data."""
