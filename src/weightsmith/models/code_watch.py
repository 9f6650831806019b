"""The watch, for the modules that call the user's code."""

from weightsmith.tracking.hooks.origins import is_user_code
from weightsmith.tracking.tracker import watch

__all__ = ["is_user_code", "watch"]
