"""Runs on Slurm: submitting them, requeueing them, and asking how they are."""
