"""The watch, for the modules that call the user's code."""

from weightsmith.watching.hooks.origins import is_user_code
from weightsmith.watching.watch import watch

__all__ = ["is_user_code", "watch"]
