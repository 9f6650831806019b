"""Deciding what is stale, and saying why."""
