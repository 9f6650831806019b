"""Model code and small checkpoints for the example recipes."""
