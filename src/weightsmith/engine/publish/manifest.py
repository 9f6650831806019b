"""The manifest beside each artifact. It holds no time, host, user, absolute path or secret."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import msgspec

import weightsmith
from weightsmith.checks.warnings import warnings_in
from weightsmith.engine.entry import Entry, OutputFile
from weightsmith.engine.facts import kind_of, name_of
from weightsmith.schema.job import Job
from weightsmith.schema.model import RUN_KEYS
from weightsmith.storage.digests import digest_file
from weightsmith.storage.paths import files_under, stays_inside
from weightsmith.storage.secrets import Secrets
from weightsmith.tensors.parallel import parallel_map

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
    def describe(name: str) -> OutputFile:
        status = (folder / name).stat()
        return OutputFile(name, status.st_size, digest_file(folder / name), bool(status.st_mode & 0o100))

    return parallel_map(describe, files_under(folder), threads)


def manifest_bytes(job: Job, entry: Entry, tensors: str | None, root: Path) -> bytes:
    facts = entry.build | entry.check | entry.build_found
    kinds = {key: kind_of(key) for key in facts}
    libraries = {
        name_of(key): facts[key]
        for key in facts
        if kinds[key].listed_as == "libraries" and not kinds[key].is_path
    }
    shared = {
        key: json.loads(value)
        for key in dict.fromkeys(("kind", "model", "samples", *RUN_KEYS))
        if (value := facts.get(f"option:{key}"))
    }
    secrets = Secrets(job)
    manifest = {
        "schema_version": SCHEMA_VERSION,
        "recipe": job.recipe,
        "artifact": job.name,
        "format": job.format,
        "files": [{"path": file.path, "size": file.size, "blake3": file.blake3} for file in entry.files],
        "options": without_absolute_paths(secrets.hide_in(job.options) | {"file": job.file}, root),
        "model": without_absolute_paths(secrets.hide_in(shared), root) or None,
        "tensors_digest": tensors,
        "libraries": dict(sorted((libraries | {"weightsmith": weightsmith.__version__}).items())),
        "checks": secrets.hide_echoes(
            {name: result for name, result in entry.checks.items() if name != "warnings"}
        ),
        "warnings": secrets.hide_echoes(warnings_in(entry.checks)),
        "dropped": entry.dropped,
        "details": secrets.hide_echoes(
            {key: value for key, value in entry.details.items() if key != "warnings"}
        ),
    }
    # Asked to indent, json falls back to Python and takes several times as long.
    compact = json.dumps(strict_json(manifest), ensure_ascii=False).encode(errors="surrogatepass")
    text = msgspec.json.format(compact, indent=1).decode(errors="surrogatepass")
    return f"{text}\n".encode(errors="backslashreplace")


def read_manifest(path: Path) -> dict[str, Any] | None:
    """A manifest of ours, or None for a file that is missing, damaged or somebody else's."""
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        ours = isinstance(manifest["schema_version"], int) and "weightsmith" in manifest["libraries"]
        return manifest if ours and all(stays_inside(file["path"]) for file in manifest["files"]) else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def without_absolute_paths(data: Any, root: Path) -> Any:
    """Paths inside the project become relative, and those outside it keep only their last part."""
    if isinstance(data, Mapping):
        return {
            key: value if key in _NAME_KEYS else without_absolute_paths(value, root)
            for key, value in data.items()
        }
    if isinstance(data, list | tuple):
        return [without_absolute_paths(item, root) for item in data]
    if not isinstance(data, str) or not ("/" in data or "\\" in data):
        return data
    text = re.sub(rf"(^-\w|^|[^\w./\\-]){re.escape(str(root))}[/\\]", r"\1", data)
    option, equals, value = text.partition("=") if text.startswith("-") else ("", "", text)
    path = PureWindowsPath(value) if PureWindowsPath(value).is_absolute() else PurePosixPath(value)
    if path.is_absolute() and len(path.parts) > 1:
        return f"{option}{equals}{'.' if Path(path) == root else f'.../{path.name}'}"
    return text


def strict_json(data: Any) -> Any:
    """The data as it reads back from JSON, which has no NaN or infinity, no tuples, and only text as keys."""
    # A mapping that stands in many places is copied once. It is held, so that its id stays its own.
    copies: dict[int, tuple[Any, Any]] = {}

    def plain(value: Any) -> Any:
        if value is None or type(value) in (str, int, bool):
            return value
        if known := copies.get(id(value)):
            return known[1]
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else str(value)
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, dict | Mapping):
            copies[id(value)] = value, {str(key): plain(item) for key, item in value.items()}
            return copies[id(value)][1]
        return json.loads(json.dumps(value))

    return plain(data)
