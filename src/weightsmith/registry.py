"""Finding a class by name, among the built-in ones and other packages' entry points.

Formats and kinds each have a registry. A class is imported only when it is asked for. Entry points are slow
to scan, so they are not read for a built-in name.
"""

import pkgutil
from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar, cast

from weightsmith.errors import WeightsmithError, suggestion

T = TypeVar("T")


class InstalledClass(NamedTuple):
    """A class that another package has registered as an entry point."""

    # As `module:Class`.
    location: str
    # The package's name on PyPI, or empty if that is not known.
    distribution: str


class Registry(Generic[T]):
    """The subclasses of one base class, by the names that recipes use."""

    def __init__(
        self, noun: str, base: type, base_name: str, group: str, built_in: Mapping[str, str]
    ) -> None:
        """`noun` and `base_name` are for messages. `built_in` has each name's `module:Class`."""
        self._noun = noun
        self._base = base
        self._base_name = base_name
        self._group = group
        self._built_in = built_in
        self._installed: dict[str, InstalledClass] | None = None
        self._classes: dict[str, type[T]] = {}

    def installed(self) -> dict[str, InstalledClass]:
        """What other packages have registered in the entry point group, by name."""
        if self._installed is None:
            self._installed = _read_entry_points(self._group)
        return self._installed

    def names(self) -> list[str]:
        """All names, the built-in ones first."""
        return list(dict.fromkeys([*self._built_in, *self.installed()]))

    def load(self, name: str) -> type[T]:
        """The class of this name. A built-in one wins over another package's."""
        if name not in self._classes:
            self._classes[name] = self._import(name)
        return self._classes[name]

    def _import(self, name: str) -> type[T]:
        if name in self._built_in:
            built_in: type[T] = pkgutil.resolve_name(self._built_in[name])
            return built_in
        if name not in self.installed():
            raise WeightsmithError(f"unknown {self._noun} '{name}'.{suggestion(name, self.names())}")
        location, _ = self.installed()[name]
        subject = f"the {self._noun} '{name}' ({location})"
        try:
            imported = pkgutil.resolve_name(location)
        except (Exception, SystemExit) as error:
            raise WeightsmithError(f"{subject} fails to import: {error!r}") from error
        if not (isinstance(imported, type) and issubclass(imported, self._base)):
            raise WeightsmithError(f"{subject} is not a {self._base_name}")
        return cast("type[T]", imported)


def _read_entry_points(group: str) -> dict[str, InstalledClass]:
    from importlib.metadata import entry_points

    installed = {}
    for point in entry_points(group=group):
        distribution = point.dist.name if point.dist else ""
        installed[point.name] = InstalledClass(point.value, distribution)
    return installed
