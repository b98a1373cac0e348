"""The ways to ask for a plan: with a model, with a Hugging Face config, or with a script."""
