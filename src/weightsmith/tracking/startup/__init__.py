"""Scripts that put the hooks into other Python processes. They run by their paths, without Weightsmith."""
