"""One HTML file on the artifacts, which needs nothing else to be shown."""
