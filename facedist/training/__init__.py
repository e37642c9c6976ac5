"""A training run, from a recipe to checkpoints."""
