"""Deciding what is stale, building it, and publishing it."""
