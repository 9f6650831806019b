"""A project's settings, plans, state and lock."""
