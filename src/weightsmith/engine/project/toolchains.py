"""What the Pythons of `project.toolchains` hold. Each is asked once where its packages are."""

import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from weightsmith.engine.project.state import State
from weightsmith.errors import WeightsmithError, suggestion
from weightsmith.schema.job import OtherPython
from weightsmith.storage.stamps import Stamp, stamp
from weightsmith.toolchains.installation import Installation


class _Answer(msgspec.Struct):
    installation: Installation
    stamps: dict[str, Stamp]


def other_pythons(setting: Mapping[str, str | None], root: Path, state: State) -> dict[str, OtherPython]:
    """By format. A Python that doesn't answer has no versions, and fails only the artifacts that need it."""
    found = {}
    for name, given in setting.items():
        if given:
            python, slot = _executable(given, root), f"toolchains/{name.encode().hex()}"
            kept = state.load(slot, _Answer)
            is_kept = kept is not None and kept.stamps == _stamps(python, kept.installation)
            installation = kept.installation if kept and is_kept else _ask(name, python)
            if installation and not is_kept:
                state.save(slot, _Answer(installation, _stamps(python, installation)))
            found[name] = OtherPython(python, installation.versions() if installation else {})
    return found


def _stamps(python: str, installation: Installation) -> dict[str, Stamp]:
    return {f"given {python}": stamp(python)} | {file: stamp(file) for file in installation.deciding_files()}


def _executable(given: str, root: Path) -> str:
    """Links are not followed: an environment's Python is a link to one without its packages."""
    path = os.path.abspath(root / os.path.expanduser(given))
    if os.path.isdir(path):
        return os.path.join(path, *(("Scripts", "python.exe") if os.name == "nt" else ("bin", "python")))
    if not os.path.dirname(given) and not os.path.exists(path):
        import shutil

        return shutil.which(given) or path
    return path


def _ask(name: str, python: str) -> Installation | None:
    from weightsmith.formats.registry import format_names, takes_toolchain
    from weightsmith.toolchains.toolchain import Toolchain

    if name not in format_names() or not takes_toolchain(name):
        known = list(filter(takes_toolchain, format_names()))
        raise WeightsmithError(
            f"project.toolchains: '{name}' is no format that runs in a toolchain.{suggestion(name, known)}"
        )
    try:
        return Toolchain(python).installation()
    except WeightsmithError:
        return None
