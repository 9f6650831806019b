"""Where a module would come from, and which version a package has, without importing it."""

import os
import sys
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from weightsmith.storage.digests import digest_bytes
from weightsmith.storage.libraries import canonical
from weightsmith.tracking.hooks.origins import dist_infos_in, is_installed, top_level_names


@cache
def usual_path() -> list[str]:
    """Where a worker looks for modules besides the project: PYTHONPATH, and the installation's folders."""
    python_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    folders = [os.path.abspath(folder) for folder in python_path if folder]
    standard_library = os.path.dirname(os.__file__)
    start = sys.path.index(standard_library) if standard_library in sys.path else 0
    return list(dict.fromkeys([*folders, *sys.path[start:]]))


@cache
def module_location(name: str) -> tuple[str | None, bool]:
    """Where the usual path, or an editable install, has a top-level module; and whether it is installed."""
    for finder in sys.meta_path:
        spec = _find_spec(finder, name)
        if spec is None:
            continue
        package_folders = list(spec.submodule_search_locations or ())
        location = package_folders[0] if package_folders else spec.origin
        if location:
            return location, is_installed(location)
    return None, False


def modules_of_distribution(name: str) -> set[str]:
    """The top-level modules of a distribution on the usual path."""
    for folder in usual_path():
        for dist_info in dist_infos_in(folder):
            if _is_dist_info_of(dist_info, name):
                return top_level_names(dist_info)
    return set()


def version_in_folder(package: Path) -> str | None:
    """The version of a package in some folder of installed packages, which need not be ours."""
    dist_infos = dist_infos_in(str(package.parent))
    matching = [dist_info for dist_info in dist_infos if _is_dist_info_of(dist_info, package.name)]
    if not matching and (package.exists() or any(package.parent.glob(f"{package.name}.*"))):
        # Its distribution has another name.
        matching = [dist_info for dist_info in dist_infos if package.name in top_level_names(dist_info)]
        if not matching:
            return "of no known version"
    return ", ".join(_version_of(Path(dist_info)) for dist_info in matching) or None


def _find_spec(finder: Any, name: str) -> ModuleSpec | None:
    if finder is PathFinder:
        return PathFinder.find_spec(name, usual_path())
    # Other finders are not asked: setuptools' finder for distutils would run code.
    if "editable" not in f"{finder.__module__} {finder!r}".lower():
        return None
    spec: ModuleSpec | None = finder.find_spec(name, None)
    return spec


def _is_dist_info_of(dist_info: str, distribution: str) -> bool:
    return canonical(os.path.basename(dist_info).partition("-")[0]) == canonical(distribution)


def _version_of(dist_info: Path) -> str:
    version = dist_info.stem.partition("-")[2]
    # This file tells where an editable install points.
    direct_url = dist_info / "direct_url.json"
    if direct_url.is_file():
        return f"{version}+{digest_bytes(direct_url.read_bytes())[:8]}"
    return version
