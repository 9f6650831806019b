"""The typed shape of recipes, settings and jobs. Nothing here imports NumPy or torch."""
