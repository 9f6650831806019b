"""Who a source's weights come from: the licence files and the card of each checkpoint and adapter."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.downloads import Downloads
from weightsmith.engine.sources.kind_files import at_commit_of, fetch_matching, folder_of
from weightsmith.engine.sources.opening import OpenSource
from weightsmith.engine.sources.remote_documents import fetch_hub_documents, hub_place, listing_beside
from weightsmith.errors import WeightsmithError
from weightsmith.models.kinds.registry import kind_of
from weightsmith.models.kinds.side_files import SIDE_FILES
from weightsmith.schema.model import ModelSpec
from weightsmith.schema.source import is_url
from weightsmith.storage.licenses import (
    documents_in,
    is_model_folder,
    local_listing,
    model_documents,
)
from weightsmith.storage.model_cards import CARD, parse_front_matter, split_card
from weightsmith.storage.paths import files_under
from weightsmith.storage.urls import public_url

# "files" is a folder of `kind.files`, which gives a configuration or a tokenizer and no weights.
Role = Literal["checkpoint", "adapter", "files"]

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
            part = Path(os.path.abspath(self._root / path))
            cached = _HUB_CACHE.search(part.as_posix())
            hub_id = "/".join(cached.groups()) if cached else None
            levels = _local_levels(part)
            if part.is_symlink():
                levels += _local_levels(part.resolve())
            return hub_id, levels
        local = self._source.locations.get(path)
        is_pinned = any(part.path == path and part.sha256 for part in self._source.spec.parts())
        place = hub_place(path)
        if place is None:
            return None, [model_documents(listing_beside(path, local, self._downloads, is_pinned))]
        folder = (folder_of(path, local) if local else path) or ""
        if self._has_side_files_of(path) and re.fullmatch(rf"{re.escape(place.top)}(@[^/]+)?/?", folder):
            # The build has downloaded them among the kind's files, so this needs no network.
            url = at_commit_of(folder, local, self._downloads) if local else folder
            patterns = kind_of(self._spec).file_patterns()
            copy = fetch_matching(url, patterns, Downloads(self._root), Activity())
        else:
            copy = fetch_hub_documents(place, local, self._downloads)
        subfolders = {name.rpartition("/")[0] for name in files_under(copy)}
        above = sorted(filter(place.is_inside, subfolders), key=len, reverse=True)
        return place.model_id, [documents_in(local_listing(copy / name)) for name in (*above, "")]

    def _has_side_files_of(self, path: str) -> bool:
        """Whether the recipe's kind takes the side files of this part."""
        kind = kind_of(self._spec)
        source = self._source.spec
        paths = [source.parts()[0].path, *kind.options.files]
        if kind.is_changed_by_adapters:
            paths += [adapter.path for adapter in source.adapters()]
        return path in paths and SIDE_FILES in kind.file_patterns()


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
