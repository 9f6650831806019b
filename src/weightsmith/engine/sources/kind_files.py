"""The files that a kind reads beside the weights, such as a configuration and a tokenizer."""

import glob
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.downloads import Downloads
from weightsmith.engine.sources.layouts import ChosenFiles
from weightsmith.engine.sources.opening import OpenSource, missing_file
from weightsmith.errors import WeightsmithError
from weightsmith.models.kinds.registry import kind_of
from weightsmith.models.kinds.side_files import SIDE_FILES, holds_weights
from weightsmith.schema.model import ModelSpec
from weightsmith.schema.source import is_url
from weightsmith.storage.digests import digest_json
from weightsmith.storage.model_cards import CARD
from weightsmith.storage.paths import ALL_SIDE_FILES, SETTINGS_FILES, expand, files_under, portable_path
from weightsmith.storage.stamps import Stamp, stable_stamp
from weightsmith.storage.urls import HTTP_SCHEMES, public_url, scheme_of


@dataclass
class KindFiles:
    """The files that were found for a recipe's kind."""

    # Each one's place on this machine, by its name in the model's folder.
    files: dict[str, Path] = field(default_factory=dict)
    # The path or URL that each comes from.
    origins: dict[str, str] = field(default_factory=dict)
    # What each local glob matched, so that a file which appears is seen.
    globs: dict[str, list[str]] = field(default_factory=dict)
    stamps: dict[str, Stamp] = field(default_factory=dict)


class _File(NamedTuple):
    local: Path
    origin: str


def find_kind_files(
    spec: ModelSpec, source: OpenSource, root: Path, downloads: Downloads, activity: Activity
) -> KindFiles:
    """Find the kind's files beside the checkpoint, and then those that the folders in `kind.files` add.

    The kind says what those beside an adapter replace.
    """
    kind = kind_of(spec)
    patterns = kind.file_patterns()
    found = KindFiles()
    if not patterns:
        return found

    def files_in(folder: str | None, is_own: bool, checkpoint: Path | None = None) -> dict[str, _File]:
        if not folder:
            return {}
        if is_url(folder):
            url = at_commit_of(folder, checkpoint, downloads) if checkpoint else folder
            local = fetch_matching(url, patterns, downloads, activity, is_own)
            files = {name: local / name for name in files_under(local)}
        elif (root / folder).is_dir():
            files = _local_files(folder, patterns, root, source.outputs, is_own, found.globs)
        elif (root / folder).exists():
            raise WeightsmithError(f"kind.files: {folder} is a file. Name its folder.")
        else:
            raise missing_file("kind.files", folder, root)
        return {
            name: _File(files[name], f"{folder.rstrip('/')}/{name}".removeprefix("./"))
            for name in sorted(files)
            if _is_named(name, patterns) or not holds_weights(files[name])
        }

    def files_beside(path: str) -> dict[str, _File]:
        local = source.locations[path]
        return files_in(folder_of(path, local), local.is_dir(), local)

    base = files_beside(source.spec.parts()[0].path)
    added: dict[str, _File] = {}
    for folder in kind.options.files:
        more = files_in(folder, is_own=True)
        # A card there describes another model, unless the checkpoint is in that folder.
        if not source.main.resolve().is_relative_to((root / folder).resolve()):
            more.pop(CARD, None)
        added = more | added
    chosen = added | base
    if kind.is_changed_by_adapters and source.spec.lora:
        adapters = []
        for adapter in source.spec.adapters():
            own_folder = folder_of(adapter.path, source.locations[adapter.path])
            if own_folder is None and not kind.options.files:
                raise WeightsmithError(
                    f"source.lora: a web server doesn't list the files beside {public_url(adapter.path)}, so "
                    "the fine-tune's tokenizer can't be found. Name a folder that has it, or the base's if "
                    "it is unchanged: `kind: {name: transformers, files: FOLDER}`."
                )
            # Trainer saves an adapter that has a name of its own in a folder below the tokenizer.
            above = posixpath.dirname((own_folder or "").rstrip("/"))
            if not is_url(adapter.path) and (root / above / "trainer_state.json").is_file():
                adapters.append(files_in(above or ".", is_own=False))
            adapters.append(files_beside(adapter.path))
        chosen = kind.with_adapter_files(base, added, adapters)
    for name, (file, origin) in sorted(chosen.items()):
        found.files[name] = file
        found.origins[name] = origin
        found.stamps[portable_path(file, root)] = stable_stamp(file)
    return found


def folder_of(path: str, local: Path) -> str | None:
    """The folder that a checkpoint is, or is in. None on a web server, which doesn't list its files."""
    if is_url(path) and scheme_of(path) in HTTP_SCHEMES:
        return None
    if local.is_dir():
        return path
    if is_url(path):
        return path.partition("?")[0].rpartition("/")[0]
    return Path(path).parent.as_posix()


def at_commit_of(url: str, checkpoint: Path, downloads: Downloads) -> str:
    """A URL on the Hub, fixed to the commit that `checkpoint` was downloaded at. Others stay as they are.

    The branch may have moved since, and the kind's files must fit the weights.
    """
    # After `@a/b`, only the Hub knows where the branch's name ends.
    match = re.fullmatch(r"(hf://(?:(?:dataset|space|model)s/)?[^/@]+/[^/@]+)(?:@[^/]+/?|(/.*))?", url)
    if not match:
        return url
    commit = downloads.version_of(checkpoint)
    if not commit:
        return url
    repository, path = match.groups(default="")
    return f"{repository}@{commit}{path}"


def fetch_matching(
    url: str, patterns: Sequence[str], downloads: Downloads, activity: Activity, is_own: bool = True
) -> Path:
    """Download the files of a remote folder that match a pattern, and return the local folder.

    `is_own` is False for a folder that a checkpoint merely lies in.
    """
    # A repository holds nothing but its model, while a bucket may hold anything.
    is_own = is_own or scheme_of(url) == "hf" or SIDE_FILES not in patterns

    def pick(names: list[str]) -> list[str]:
        picked = {name for name in names if _is_named(name, patterns)}
        if SIDE_FILES in patterns:
            from weightsmith.storage.remote.side_files import remote_side_files

            picked.update(remote_side_files(url, names, is_own))
        return sorted(picked)

    choice = list(patterns) if is_own else [*patterns, SETTINGS_FILES]
    local = downloads.locate(url, None, activity, ChosenFiles(digest_json(choice), pick))
    if not local.is_dir():
        raise WeightsmithError("kind.files: a URL must name a folder, on the Hub or in object storage")
    return local


def _is_named(name: str, patterns: Sequence[str]) -> bool:
    """Whether a glob matches. As in a local one, a wildcard stops at a slash, and a folder brings it all."""
    parts = name.split("/")
    globs = (pattern.split("/") for pattern in patterns if pattern != SIDE_FILES)
    return any(len(parts) >= len(each) and all(map(fnmatchcase, parts, each)) for each in globs)


def _local_files(
    folder: str,
    patterns: Sequence[str],
    root: Path,
    outputs: Sequence[str],
    is_own: bool,
    globs: dict[str, list[str]],
) -> dict[str, Path]:
    """The matching files in a local folder, by their names in it. Each glob's matches go into `globs`."""
    base = portable_path(Path(folder), root)
    prefix = "" if base == "." else f"{base}/"
    files = {}
    for pattern in patterns:
        if pattern == SIDE_FILES:
            full_pattern = prefix + (ALL_SIDE_FILES if is_own else SETTINGS_FILES)
        else:
            full_pattern = glob.escape(prefix) + pattern
        globs[full_pattern] = expand(full_pattern, root, outputs)
        for file in globs[full_pattern]:
            files[file.removeprefix(prefix)] = root / file
    return files
