"""Scores of predictions, from arrays."""
