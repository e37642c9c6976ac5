"""Verification protocols and their metrics."""
