"""Applications of the trained models. Each has an extra of its own, and only the command line imports it."""
