"""Make for model weights."""

from typing import TYPE_CHECKING

from weightsmith.telemetry import turn_off_telemetry

if TYPE_CHECKING:
    from weightsmith.api import build, load, set_attributes

__all__ = ["build", "load", "set_attributes"]
__version__ = "0.10.0"

turn_off_telemetry()


def __getattr__(name: str) -> object:
    # Imported lazily: every command imports this package, and most never call these functions.
    if name in __all__:
        import importlib

        return getattr(importlib.import_module("weightsmith.api"), name)
    raise AttributeError(f"module 'weightsmith' has no attribute {name!r}")
