"""Assembling, verifying and reproducing releases, and the HTML report."""
