"""The versions of the packages in the Pythons that `project.toolchains` names.

Each Python is started once, to ask where its packages are, and the answer is kept in the project's state.
"""

import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from weightsmith.engine.project.state import State
from weightsmith.errors import WeightsmithError, suggestion
from weightsmith.schema.job import OtherPython
from weightsmith.storage.stamps import Stamp, stamp
from weightsmith.toolchains.installation import Installation


class _SavedInstallation(msgspec.Struct):
    installation: Installation
    # The stamps of the files that decide where its packages are.
    stamps: dict[str, Stamp]


def other_pythons(setting: Mapping[str, str | None], root: Path, state: State) -> dict[str, OtherPython]:
    """Each format's Python. One that doesn't answer has no versions, and fails only the jobs that need it."""
    pythons = {}
    for format_name, given in setting.items():
        if not given:
            continue
        python = _executable(given, root)
        installation = _installation_of(format_name, python, state)
        versions = installation.versions() if installation else {}
        pythons[format_name] = OtherPython(python, versions)
    return pythons


def _installation_of(format_name: str, python: str, state: State) -> Installation | None:
    file = f"toolchains/{format_name.encode().hex()}"
    saved = state.load(file, _SavedInstallation)
    if saved and saved.stamps == _stamps(python, saved.installation):
        return saved.installation
    installation = _ask_python(format_name, python)
    if installation:
        state.save(file, _SavedInstallation(installation, _stamps(python, installation)))
    return installation


def _stamps(python: str, installation: Installation) -> dict[str, Stamp]:
    return {f"given {python}": stamp(python)} | {file: stamp(file) for file in installation.deciding_files()}


def _executable(given: str, root: Path) -> str:
    """The Python that a path, an environment's folder or a name on PATH stands for.

    Links are not followed: an environment's Python is a link to one without its packages.
    """
    path = os.path.abspath(root / os.path.expanduser(given))
    if os.path.isdir(path):
        if os.name == "nt":
            return os.path.join(path, "Scripts", "python.exe")
        return os.path.join(path, "bin", "python")
    if not os.path.dirname(given) and not os.path.exists(path):
        import shutil

        return shutil.which(given) or path
    return path


def _ask_python(format_name: str, python: str) -> Installation | None:
    from weightsmith.formats.registry import format_names, takes_toolchain
    from weightsmith.toolchains.toolchain import Toolchain

    if format_name not in format_names() or not takes_toolchain(format_name):
        hint = suggestion(format_name, filter(takes_toolchain, format_names()))
        raise WeightsmithError(
            f"project.toolchains: '{format_name}' is no format that runs in a toolchain.{hint}"
        )
    try:
        return Toolchain(python).installation()
    except WeightsmithError:
        return None
