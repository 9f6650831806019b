"""Kinds of model: what an ecosystem's library knows, so that a recipe needn't say it."""
