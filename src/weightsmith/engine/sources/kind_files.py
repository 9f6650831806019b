"""The files that a kind reads beside the weights, such as a configuration and a tokenizer."""

import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.downloads import ChosenFiles, Downloads
from weightsmith.engine.sources.opening import OpenSource, missing_file
from weightsmith.errors import WeightsmithError
from weightsmith.models.kinds.registry import kind_of
from weightsmith.schema.model import ModelSpec
from weightsmith.schema.source import is_url
from weightsmith.storage.digests import digest_json
from weightsmith.storage.paths import expand, files_under, portable_path
from weightsmith.storage.urls import HTTP_SCHEMES, scheme_of


@dataclass
class KindFiles:
    # Each one's place on this machine, by its name in the model's folder.
    files: dict[str, Path] = field(default_factory=dict)
    # The path or URL that each comes from.
    origins: dict[str, str] = field(default_factory=dict)
    # What each local glob matched, so that a file which appears is seen.
    globs: dict[str, list[str]] = field(default_factory=dict)


def find_kind_files(
    spec: ModelSpec, source: OpenSource, root: Path, downloads: Downloads, activity: Activity
) -> KindFiles:
    """Those beside the checkpoint, and then what `kind.files` adds to them."""
    kind, found = kind_of(spec), KindFiles()
    if not (patterns := kind.file_patterns()):
        return found
    beside = folder_of(source.spec.parts()[0].path, source.main)
    for folder in filter(None, [beside, *kind.options.files]):
        if is_url(folder):
            url = at_commit_of(folder, source.main, downloads) if folder == beside else folder
            local = fetch_matching(url, patterns, downloads, activity)
            files = {name: local / name for name in files_under(local)}
        elif (root / folder).is_dir():
            files = _local_files(folder, patterns, root, found.globs)
        elif (root / folder).exists():
            raise WeightsmithError(f"kind.files: {folder} is a file. Name its folder.")
        else:
            raise missing_file("kind.files", folder, root)
        for name in sorted(files.keys() - found.files.keys()):
            found.files[name] = files[name]
            found.origins[name] = f"{folder.rstrip('/')}/{name}".removeprefix("./")
    return found


def folder_of(path: str, local: Path) -> str | None:
    """The folder that a checkpoint is, or is in. None on a web server, which doesn't list its files."""
    if not is_url(path):
        return path if local.is_dir() else Path(path).parent.as_posix()
    if scheme_of(path) in HTTP_SCHEMES:
        return None
    return path if local.is_dir() else path.partition("?")[0].rpartition("/")[0]


def at_commit_of(url: str, checkpoint: Path, downloads: Downloads) -> str:
    """A branch of the Hub may have moved since the weights were downloaded, and their files must fit them."""
    # After `@a/b`, only the Hub knows where the branch's name ends.
    match = re.fullmatch(r"(hf://(?:(?:dataset|space|model)s/)?[^/@]+/[^/@]+)(?:@[^/]+/?|(/.*))?", url)
    commit = downloads.version_of(checkpoint) if match else None
    return f"{match[1]}@{commit}{match[2] or ''}" if match and commit else url


def fetch_matching(url: str, patterns: Sequence[str], downloads: Downloads, activity: Activity) -> Path:
    def matches(name: str, pattern: str) -> bool:
        # As in a local glob, a wildcard stops at a slash, and a folder brings all that it holds.
        parts, wanted = name.split("/"), pattern.split("/")
        return len(parts) >= len(wanted) and all(map(fnmatchcase, parts, wanted))

    def pick(names: list[str]) -> list[str]:
        return [name for name in names if any(matches(name, pattern) for pattern in patterns)]

    local = downloads.locate(url, None, activity, ChosenFiles(digest_json(list(patterns)), pick))
    if not local.is_dir():
        raise WeightsmithError("kind.files: a URL must name a folder, on the Hub or in object storage")
    return local


def _local_files(
    folder: str, patterns: Sequence[str], root: Path, globs: dict[str, list[str]]
) -> dict[str, Path]:
    base = portable_path(Path(folder), root)
    prefix = "" if base == "." else f"{base}/"
    own = {(whole := glob.escape(prefix) + pattern): expand(whole, root) for pattern in patterns}
    globs |= own
    return {file.removeprefix(prefix): root / file for files in own.values() for file in files}
