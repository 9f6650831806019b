"""Who a source's weights come from: the licence files and the card of each checkpoint and adapter."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.downloads import Downloads
from weightsmith.engine.sources.kind_files import at_commit_of, fetch_matching, folder_of
from weightsmith.engine.sources.layouts import ChosenFiles
from weightsmith.engine.sources.opening import OpenSource
from weightsmith.errors import WeightsmithError
from weightsmith.models.kinds.registry import kind_of
from weightsmith.models.kinds.side_files import SIDE_FILES
from weightsmith.schema.model import ModelSpec
from weightsmith.schema.source import is_url
from weightsmith.storage.digests import digest_json
from weightsmith.storage.licenses import (
    documents_in,
    is_document,
    is_model_folder,
    local_listing,
    model_documents,
)
from weightsmith.storage.model_cards import CARD, parse_front_matter, split_card
from weightsmith.storage.ownership import STATE_FOLDER
from weightsmith.storage.paths import files_under
from weightsmith.storage.side_files import PIPELINE_INDEX
from weightsmith.storage.urls import public_url

# "files" is a folder of `kind.files`, which gives a configuration or a tokenizer and no weights.
Role = Literal["checkpoint", "adapter", "files"]

_HUB_URL = re.compile(r"hf://(?:(dataset|space|model)s/)?([^/@]+/[^/@]+)(.*)", re.IGNORECASE)
_HUB_WEB_URL = re.compile(r"https://(?:huggingface|hf)\.co/((?:datasets/|spaces/)?[^/]+/[^/]+)/resolve/(.*)")
_HUB_CACHE = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/[0-9a-f]{40}(?:/|$)")
# How many folders above a checkpoint's own may still be the model's.
_MOST_LEVELS = 2


@dataclass(frozen=True)
class FoundOrigin:
    """What stands beside one part of a source."""

    role: Role
    # As in the recipe.
    path: str
    # The model's repository on the Hub, as ORG/NAME.
    hub_id: str | None = None
    # The front matter of its card.
    metadata: dict[str, Any] = field(default_factory=dict)
    # The content of each licence file, by its name.
    licenses: dict[str, bytes] = field(default_factory=dict)


class OriginFinder:
    """Reads the origins of one recipe's source, which has been downloaded."""

    def __init__(self, spec: ModelSpec, source: OpenSource, root: Path) -> None:
        self._spec = spec
        self._source = source
        self._root = root
        self._downloads = Downloads(root, "download")

    def parts(self) -> list[tuple[Role, str]]:
        """The role and the path of each part that may have a licence."""
        parts: list[tuple[Role, str]] = []
        for part in self._source.spec.parts():
            if part.role != "mask":
                parts.append((part.role, part.path))
        return parts + [("files", folder) for folder in kind_of(self._spec).options.files]

    def find(self, role: Role, path: str) -> FoundOrigin:
        """Read one part's licence files and card. Raises if a server that may have them can't be asked."""
        try:
            hub_id, levels = self._look_up(path)
        except WeightsmithError as error:
            raise WeightsmithError(
                f"the licence of {public_url(path)} could not be looked up, and a release must carry it: "
                f"{str(error).rstrip('.')}. Run this once with access to the server, or put the model and "
                "its licence in a folder and name that in the recipe."
            ) from None
        metadata: dict[str, Any] = {}
        licenses: dict[str, bytes] = {}
        for documents in levels:
            metadata = _metadata(documents.pop(CARD, b""), path) | metadata
            licenses = documents | licenses
            if metadata.get("license") and licenses:
                break
        return FoundOrigin(role, path, hub_id, metadata, dict(sorted(licenses.items())))

    def _look_up(self, path: str) -> tuple[str | None, list[dict[str, bytes]]]:
        """The Hub's id, and the documents of the part's folder and then of the model's folders above it."""
        if not is_url(path):
            local = Path(os.path.abspath(self._root / path))
            cached = _HUB_CACHE.search(local.as_posix())
            hub_id = "/".join(cached.groups()) if cached else None
            return hub_id, _local_levels(local)
        url = path
        if on_web := _HUB_WEB_URL.fullmatch(public_url(path)):
            url = f"hf://{on_web[1]}@{on_web[2]}"
        if on_hub := _HUB_URL.fullmatch(url.rstrip("/")):
            sort, repository, rest = on_hub.groups()
            is_model = (sort or "model").lower() == "model"
            top = f"hf://{repository}" if is_model else f"hf://{sort}s/{repository}"
            return repository if is_model else None, self._hub_levels(path, top, rest)

        from weightsmith.storage.remote.licenses import remote_listing

        is_folder = path not in self._source.locations or self._source.locations[path].is_dir()
        listing = remote_listing(path, is_folder, self._root / STATE_FOLDER / "licenses")
        return None, [model_documents(listing)]

    def _hub_levels(self, path: str, top: str, rest: str) -> list[dict[str, bytes]]:
        """`top` is the repository's URL, and `rest` the revision and the path that follow it."""
        folder = self._download_from_hub(path, top, rest)
        subfolders = {name.rpartition("/")[0] for name in files_under(folder)}
        above = sorted((name for name in subfolders if _is_above(name, rest)), key=len, reverse=True)
        return [documents_in(local_listing(folder / name)) for name in (*above, "")]

    def _has_side_files_of(self, path: str) -> bool:
        """Whether the recipe's kind takes the side files of this part."""
        kind = kind_of(self._spec)
        source = self._source.spec
        paths = [source.parts()[0].path, *kind.options.files]
        if kind.is_changed_by_adapters:
            paths += [adapter.path for adapter in source.adapters()]
        return path in paths and SIDE_FILES in kind.file_patterns()

    def _download_from_hub(self, path: str, top: str, rest: str) -> Path:
        """A folder with the repository's documents, at the commit that the weights are from."""
        local = self._source.locations.get(path)
        folder = (folder_of(path, local) if local else path) or ""
        if self._has_side_files_of(path) and re.fullmatch(rf"{re.escape(top)}(@[^/]+)?/?", folder):
            # The build has downloaded them among the kind's files, so this needs no network.
            url = at_commit_of(folder, local, self._downloads) if local else folder
            return fetch_matching(url, kind_of(self._spec).file_patterns(), Downloads(self._root), Activity())
        commit = self._downloads.version_of(local) if local and path.startswith("hf://") else None
        revision = f"@{commit}" if commit else re.sub(r"/.*", "", rest)

        def pick(names: list[str]) -> list[str]:
            # A pipeline's index shows that the licences in its subfolders are the model's.
            picked = {PIPELINE_INDEX}.intersection(names)
            for name in names:
                folder, _, file = name.rpartition("/")
                if (name.count("/") <= 1 and is_document(name)) or (
                    _is_above(folder, rest) and is_document(file)
                ):
                    picked.add(name)
            return sorted(picked)

        layout = ChosenFiles(digest_json(["licenses", rest]), pick)
        return self._downloads.locate(top + revision, None, Activity(), layout)


def _is_above(subfolder: str, rest: str) -> bool:
    """Whether a URL leads into this subfolder. Only the Hub knows where the revision ends."""
    return bool(subfolder) and f"/{subfolder}/" in f"{rest}/"


def _local_levels(part: Path) -> list[dict[str, bytes]]:
    folder = part if part.is_dir() else part.parent
    levels = [model_documents(local_listing(folder))]
    for parent in folder.parents[:_MOST_LEVELS]:
        listing = local_listing(parent)
        # A model with a licence of its own may merely be kept in another's folder.
        if any(documents.keys() - {CARD} for documents in levels) or not is_model_folder(listing):
            break
        levels.append(documents_in(listing))
    return levels


def _metadata(card: bytes, path: str) -> dict[str, Any]:
    front_matter = split_card(card).front_matter
    try:
        return parse_front_matter(front_matter)
    except ValueError as error:
        if "license" not in front_matter:
            return {}
        raise WeightsmithError(
            f"the {CARD} of {public_url(path)} names a licence, and its front matter is not valid YAML: "
            f"{error}. Correct that file."
        ) from None
