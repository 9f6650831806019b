"""Comparing an artifact with the source model: cases, measures, verdicts and warnings, for every format."""
