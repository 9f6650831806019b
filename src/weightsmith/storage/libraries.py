"""The versions of installed libraries, without importing them.

importlib.metadata parses a file for each answer; a build with nothing to do can't afford that.
"""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from functools import cache


def canonical(name: str) -> str:
    """A distribution's name as PEP 503 normalizes it: `Foo_Bar` becomes `foo-bar`."""
    return re.sub(r"[-_.]+", "-", name).lower()


@cache
def installed_versions() -> dict[str, str | None]:
    """The version of each distribution that this Python can import, by its canonical name."""
    return versions_in(sys.path)


def versions_in(folders: Iterable[str]) -> dict[str, str | None]:
    """Each distribution's version as its folder's name gives it. An egg's folder gives none."""
    versions: dict[str, str | None] = {}
    for folder in folders:
        try:
            names = sorted(os.listdir(folder or "."))
        except OSError:
            continue
        for name in names:
            stem, suffix = os.path.splitext(name)
            if suffix == ".dist-info":
                distribution, _, version = stem.partition("-")
                versions.setdefault(canonical(distribution), version)
            elif suffix == ".egg-info":
                versions.setdefault(canonical(stem.partition("-")[0]), None)
    return versions


@cache
def library_version(name: str) -> str | None:
    """The version of a distribution, or of `python`; None if it is not installed."""
    if name == "python":
        return f"{sys.version_info.major}.{sys.version_info.minor}"
    name = canonical(name)
    versions = installed_versions()
    if name not in versions:
        return _variant_version(name)
    if versions[name]:
        return versions[name]
    from importlib import metadata

    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def distributions_of(package: str) -> list[str]:
    """The distributions that provide a top-level package."""
    if canonical(package) in installed_versions():
        return [canonical(package)]
    return sorted(canonical(name) for name in _providers().get(package, ()))


def _variant_version(name: str) -> str | None:
    """The version of a distribution such as NAME-gpu, if the package NAME is installed."""
    versions = installed_versions()
    variants = [distribution for distribution in versions if distribution.startswith(f"{name}-")]
    if variants and any(os.path.isfile(os.path.join(folder, name, "__init__.py")) for folder in sys.path):
        return versions[variants[0]]
    return None


@cache
def _providers() -> Mapping[str, list[str]]:
    from importlib import metadata

    return metadata.packages_distributions()
