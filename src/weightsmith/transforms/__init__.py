"""Functions from Weights to Weights."""
