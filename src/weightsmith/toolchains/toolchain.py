"""The Python that holds a runtime's tools."""

import pkgutil
from collections.abc import Sequence
from typing import Any, Protocol

from weightsmith.storage.libraries import library_version


class Toolchain(Protocol):
    def versions(self, names: Sequence[str]) -> dict[str, str | None]:
        """Each distribution's version there, or None if it is not installed."""

    def call(self, function: str, **data: Any) -> Any:
        """Call `module:function` there."""


class ThisPython:
    def versions(self, names: Sequence[str]) -> dict[str, str | None]:
        return {name: library_version(name) for name in names}

    def call(self, function: str, **data: Any) -> Any:
        return pkgutil.resolve_name(function)(**data)
