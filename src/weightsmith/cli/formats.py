"""weightsmith formats [OVERRIDE...] [--json]"""

import argparse
import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from weightsmith.engine.project.project import Project, find_root
from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.registry import format_class, format_names, takes_toolchain
from weightsmith.formats.runtime.toolchains import install_command
from weightsmith.models.kinds.registry import kind_class, kind_names
from weightsmith.schema.job import OtherPython
from weightsmith.storage.libraries import canonical, library_version
from weightsmith.text import table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", metavar="OVERRIDE", nargs="*", default=[], help="such as profile=ci")
    parser.add_argument(
        "--json", action="store_true", help="print a list of type, name, usable, versions, python and remedy"
    )


def run(arguments: argparse.Namespace) -> int:
    root = None
    with contextlib.suppress(WeightsmithError):
        root = find_root(Path.cwd())
    if root is None and arguments.overrides:
        find_root(Path.cwd())
    toolchains = Project(root, arguments.overrides).toolchains if root else {}
    found = [_format(name, toolchains.get(name)) for name in format_names()]
    found += map(_kind, kind_names())
    print(json.dumps(found, indent=1) if arguments.json else "\n".join(_lines(found)))
    return 0


def _format(name: str, toolchain: OtherPython | None) -> dict[str, Any]:
    try:
        requires = format_class(name).requires
    except WeightsmithError as error:
        return _entry("format", name, {}, None, str(error))
    if toolchain is None:
        return _entry("format", name, {each: library_version(each) for each in requires})
    if not toolchain.versions:
        problem = f"project.toolchains.{name}: {toolchain.path} is not a Python that starts"
        return _entry("format", name, {}, toolchain.path, problem)
    return _entry(
        "format", name, {each: toolchain.versions.get(canonical(each)) for each in requires}, toolchain.path
    )


def _kind(name: str) -> dict[str, Any]:
    try:
        return _entry("kind", name, {each: library_version(each) for each in kind_class(name).libraries})
    except WeightsmithError as error:
        return _entry("kind", name, {}, None, str(error))


def _entry(
    type_: str, name: str, versions: Mapping[str, str | None], python: str | None = None, problem: str = ""
) -> dict[str, Any]:
    missing = [each for each, version in versions.items() if not version]
    remedy = install_command(missing, python) if missing else problem or None
    return {
        "type": type_,
        "name": name,
        "usable": not remedy,
        "versions": versions,
        "python": python,
        "remedy": remedy,
    }


def _lines(found: list[dict[str, Any]]) -> Iterator[str]:
    for type_ in dict.fromkeys(each["type"] for each in found):
        yield f"{type_}s"
        yield from table([_row(each) for each in found if each["type"] == type_])
    missing = (each for each in found if each["type"] == "format" and each["versions"] and not each["usable"])
    if names := [each["name"] for each in missing if takes_toolchain(each["name"]) and not each["python"]]:
        yield f"\nThe tools of {listing(names)} can also be in another Python: set project.toolchains.FORMAT."


def _row(entry: dict[str, Any]) -> tuple[str, str, str]:
    if not entry["usable"]:
        return entry["name"], "missing", entry["remedy"]
    versions = ", ".join(f"{name} {version}" for name, version in entry["versions"].items())
    return entry["name"], "usable", versions + (f", in {entry['python']}" if entry["python"] else "")
