"""Scripts that put the hooks into other Python processes. They run by their paths, and are never imported."""
