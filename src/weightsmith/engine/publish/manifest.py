"""The manifest beside each artifact. It holds no time, host, user, absolute path or secret."""

import json
import math
import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import msgspec

import weightsmith
from weightsmith.engine.entry import Entry, OutputFile
from weightsmith.progress import counted_map
from weightsmith.schema.job import Job
from weightsmith.schema.model import RUN_KEYS
from weightsmith.storage.digests import digest_file
from weightsmith.storage.paths import files_under, stays_inside
from weightsmith.storage.secrets import Secrets
from weightsmith.tracking.facts import Facts, kind_of, name_of

SCHEMA_VERSION = 1
# These hold names of tensors and graph values, and one like /conv/Conv_output_0 only looks like a path.
_NAME_KEYS = frozenset(
    {
        "input_names",
        "output_names",
        "outputs",
        "keep",
        "drop",
        "keep_dtype",
        "keep_int8",
        "only",
        "except",
        "rename",
    }
)


def describe_files(folder: Path, threads: int | None = None) -> list[OutputFile]:
    """The name, size and digest of every file below `folder`."""

    def describe(name: str) -> OutputFile:
        status = (folder / name).stat()
        return OutputFile(
            name, status.st_size, digest_file(folder / name), bool(status.st_mode & stat.S_IXUSR)
        )

    names = files_under(folder)
    return counted_map(describe, names, [os.path.getsize(folder / name) for name in names], threads)


def manifest_bytes(job: Job, entry: Entry, tensors: str | None, root: Path) -> bytes:
    """The manifest file for a result. `tensors` is the digest of its tensors, and `root` the project."""
    facts = entry.build | entry.check | entry.build_found
    checks = {name: result for name, result in entry.checks.items() if name not in ("warnings", "notes")}
    details = {key: value for key, value in entry.details.items() if key != "warnings"}
    secrets = Secrets(job)
    manifest = {
        "schema_version": SCHEMA_VERSION,
        "recipe": job.recipe,
        "artifact": job.name,
        "format": job.format,
        "files": [{"path": file.path, "size": file.size, "blake3": file.blake3} for file in entry.files],
        "options": without_absolute_paths(secrets.hide_in(job.options) | {"file": job.file}, root),
        "model": without_absolute_paths(secrets.hide_in(_model_keys(facts)), root) or None,
        "tensors_digest": tensors,
        "libraries": _library_versions(facts),
        "checks": secrets.hide_echoes(checks),
        "warnings": secrets.hide_echoes(entry.checks.get("warnings", [])),
        "dropped": entry.dropped,
        "details": secrets.hide_echoes(details),
    }
    if "notes" in entry.checks:
        manifest["notes"] = secrets.hide_echoes(entry.checks["notes"])
    # Asked to indent, json falls back to Python and takes several times as long.
    compact = json.dumps(strict_json(manifest), ensure_ascii=False).encode(errors="surrogatepass")
    text = msgspec.json.format(compact, indent=1).decode(errors="surrogatepass")
    return f"{text}\n".encode(errors="backslashreplace")


def read_manifest(path: Path) -> dict[str, Any] | None:
    """A manifest of ours, or None for a file that is missing, damaged or somebody else's."""
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        is_ours = isinstance(manifest["schema_version"], int) and "weightsmith" in manifest["libraries"]
        if is_ours and all(stays_inside(file["path"]) for file in manifest["files"]):
            return manifest
        return None
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def without_absolute_paths(data: Any, root: Path) -> Any:
    """A copy of JSON data in which paths inside `root` are relative, and others keep only their name."""
    if isinstance(data, Mapping):
        copy = dict(data)
        for key in copy.keys() - _NAME_KEYS:
            copy[key] = without_absolute_paths(copy[key], root)
        return copy
    if isinstance(data, list | tuple):
        return [without_absolute_paths(item, root) for item in data]
    if isinstance(data, str) and ("/" in data or "\\" in data):
        return _without_absolute_path(data, root)
    return data


def strict_json(data: Any) -> Any:
    """The data as it reads back from JSON, which has no NaN or infinity, no tuples, and only text as keys."""
    # A mapping that stands in many places is copied once. It is held, so that its id stays its own.
    copies: dict[int, tuple[Any, Any]] = {}

    def plain(value: Any) -> Any:
        if value is None or type(value) in (str, int, bool):
            return value
        if id(value) in copies:
            _, copy = copies[id(value)]
            return copy
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else str(value)
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, dict | Mapping):
            copy = {str(key): plain(item) for key, item in value.items()}
            copies[id(value)] = value, copy
            return copy
        return json.loads(json.dumps(value))

    return plain(data)


def _library_versions(facts: Facts) -> dict[str, str | None]:
    """The versions of Weightsmith and of the libraries among the facts, sorted by name."""
    versions = {}
    for key, version in facts.items():
        kind = kind_of(key)
        if kind.listed_as == "libraries" and not kind.is_path:
            versions[name_of(key)] = version
    versions["weightsmith"] = weightsmith.__version__
    return dict(sorted(versions.items()))


def _model_keys(facts: Facts) -> dict[str, Any]:
    """The recipe's keys that make and call the model, as far as this artifact has used them."""
    keys = {}
    for key in ("kind", "model", "samples", *RUN_KEYS):
        if value := facts.get(f"option:{key}"):
            keys[key] = json.loads(value)
    return keys


def _without_absolute_path(text: str, root: Path) -> str:
    """For one text, which may be a command's argument, such as `--out=/a/b` or `-I/a/b`."""
    text = re.sub(rf"(^-\w|^|[^\w./\\-]){re.escape(str(root))}[/\\]", r"\1", text)
    prefix = ""
    value = text
    if text.startswith("-"):
        option, equals, value = text.partition("=")
        prefix = option + equals
    path = PureWindowsPath(value) if PureWindowsPath(value).is_absolute() else PurePosixPath(value)
    if not path.is_absolute() or len(path.parts) < 2:
        return text
    if Path(path) == root:
        return f"{prefix}."
    return f"{prefix}.../{path.name}"
