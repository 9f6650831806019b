"""Measures the checks: damages artifacts, and compares each verdict with the harm done."""
