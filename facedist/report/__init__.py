"""Figures and a page about runs and results."""
