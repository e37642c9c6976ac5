"""The model-parallel margin classifier."""
