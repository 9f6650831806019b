"""`weightsmith formats`: list the formats and kinds, and how to install those that are missing."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec

from weightsmith.engine.project.project import Project, find_root
from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.registry import format_class, format_names, takes_toolchain
from weightsmith.formats.runtime.format import install_command
from weightsmith.models.kinds.registry import kind_class, kind_names
from weightsmith.schema.job import OtherPython
from weightsmith.storage.libraries import canonical, library_version
from weightsmith.text import table


class _Availability(msgspec.Struct):
    """Whether a format or a kind can be used here. The fields are the keys of the JSON output."""

    type: Literal["format", "kind"]
    name: str
    usable: bool
    # The libraries that it needs. A missing one has None.
    versions: dict[str, str | None]
    # The other Python that holds its tools, if the project names one.
    python: str | None
    remedy: str | None


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", metavar="OVERRIDE", nargs="*", default=[], help="such as profile=ci")
    parser.add_argument(
        "--json", action="store_true", help="print a list of type, name, usable, versions, python and remedy"
    )


def run(arguments: argparse.Namespace) -> int:
    """Print every format and kind, as a table or as JSON."""
    toolchains = _toolchains(arguments.overrides)
    entries = [_format_entry(name, toolchains.get(name)) for name in format_names()]
    entries += [_kind_entry(name) for name in kind_names()]
    if arguments.json:
        print(json.dumps(msgspec.to_builtins(entries), indent=1))
    else:
        print(*_table_lines(entries), sep="\n")
    return 0


def _toolchains(overrides: Sequence[str]) -> dict[str, OtherPython]:
    """The toolchains of the project that holds the current folder. Without overrides, there may be none."""
    try:
        root = find_root(Path.cwd())
    except WeightsmithError:
        if overrides:
            raise
        return {}
    return Project(root, overrides).toolchains


def _format_entry(name: str, toolchain: OtherPython | None) -> _Availability:
    try:
        libraries = format_class(name).requires
    except WeightsmithError as error:
        return _broken_entry("format", name, str(error))
    if toolchain is None:
        return _entry("format", name, {library: library_version(library) for library in libraries})
    if not toolchain.versions:
        problem = f"project.toolchains.{name}: {toolchain.path} is not a Python that starts"
        return _broken_entry("format", name, problem, toolchain.path)
    versions = {library: toolchain.versions.get(canonical(library)) for library in libraries}
    return _entry("format", name, versions, toolchain.path)


def _kind_entry(name: str) -> _Availability:
    try:
        libraries = kind_class(name).libraries
    except WeightsmithError as error:
        return _broken_entry("kind", name, str(error))
    return _entry("kind", name, {library: library_version(library) for library in libraries})


def _entry(
    type_: Literal["format", "kind"], name: str, versions: dict[str, str | None], python: str | None = None
) -> _Availability:
    missing = [library for library, version in versions.items() if not version]
    remedy = install_command(missing, python) if missing else None
    return _Availability(type_, name, not missing, versions, python, remedy)


def _broken_entry(
    type_: Literal["format", "kind"], name: str, problem: str, python: str | None = None
) -> _Availability:
    return _Availability(type_, name, usable=False, versions={}, python=python, remedy=problem)


def _table_lines(entries: list[_Availability]) -> list[str]:
    lines = []
    for type_ in dict.fromkeys(entry.type for entry in entries):
        lines.append(f"{type_}s")
        lines += table([_row(entry) for entry in entries if entry.type == type_])
    if names := [entry.name for entry in entries if _could_use_toolchain(entry)]:
        lines.append(
            f"\nThe tools of {listing(names)} can also be in another Python: set project.toolchains.FORMAT."
        )
    return lines


def _could_use_toolchain(entry: _Availability) -> bool:
    """Whether it is a format that lacks libraries here, and could find them in another Python."""
    lacks_libraries = bool(entry.versions) and not entry.usable
    return entry.type == "format" and lacks_libraries and takes_toolchain(entry.name) and not entry.python


def _row(entry: _Availability) -> tuple[str, str, str]:
    if entry.remedy:
        return entry.name, "missing", entry.remedy
    versions = ", ".join(f"{library} {version}" for library, version in entry.versions.items())
    if entry.python:
        versions += f", in {entry.python}"
    return entry.name, "usable", versions
