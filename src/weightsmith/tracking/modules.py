"""Where a module would come from, without importing it."""

import os
import sys
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

from weightsmith.storage.digests import digest_bytes
from weightsmith.storage.libraries import canonical
from weightsmith.tracking.hooks.origins import is_installed, modules_of, records_in


@cache
def usual_path() -> list[str]:
    """Where a worker looks for modules besides the project: PYTHONPATH, and the installation's folders."""
    given = [os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    standard = os.path.dirname(os.__file__)
    return list(dict.fromkeys([*given, *sys.path[sys.path.index(standard) if standard in sys.path else 0 :]]))


@cache
def module_location(name: str) -> tuple[str | None, bool]:
    """Where the usual path, or an editable install, has a top-level module; and whether it is installed."""
    for finder in sys.meta_path:
        # Importing distutils through setuptools' finder would run code.
        if finder is PathFinder or "editable" in f"{finder.__module__} {finder!r}".lower():
            spec = finder.find_spec(name, usual_path() if finder is PathFinder else None)
            if spec and (place := next(iter(spec.submodule_search_locations or ()), spec.origin)):
                return place, is_installed(place)
    return None, False


def modules_of_distribution(name: str) -> set[str]:
    records = (record for folder in usual_path() for record in records_in(folder))
    return next((modules_of(each) for each in records if _is_record_of(each, name)), set())


def _is_record_of(record: str, name: str) -> bool:
    return canonical(os.path.basename(record).partition("-")[0]) == canonical(name)


def version_in_folder(package: Path) -> str | None:
    """The version of a package in some folder of installed packages, which need not be ours."""
    records = records_in(str(package.parent))
    named = [each for each in records if _is_record_of(each, package.name)]
    if not named and (package.exists() or any(package.parent.glob(f"{package.name}.*"))):
        named = [record for record in records if package.name in modules_of(record)]
        if not named:
            return "of no known version"
    versions = []
    for record in map(Path, named):
        # This tells where an editable install points.
        source = record / "direct_url.json"
        mark = f"+{digest_bytes(source.read_bytes())[:8]}" if source.is_file() else ""
        versions.append(record.stem.partition("-")[2] + mark)
    return ", ".join(versions) or None
