"""The licence files and the card of a checkpoint that a URL names.

They are fetched when the checkpoint is, so that a later release needs no network.
"""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.downloads import Downloads
from weightsmith.engine.sources.layouts import ChosenFiles
from weightsmith.errors import WeightsmithError
from weightsmith.storage.digests import digest_json
from weightsmith.storage.licenses import Listing, is_document
from weightsmith.storage.ownership import STATE_FOLDER
from weightsmith.storage.side_files import PIPELINE_INDEX
from weightsmith.storage.urls import public_url

_HUB_URL = re.compile(r"hf://(?:(dataset|space|model)s/)?([^/@]+/[^/@]+)(.*)", re.IGNORECASE)
_HUB_WEB_URL = re.compile(r"https://(?:huggingface|hf)\.co/((?:datasets/|spaces/)?[^/]+/[^/]+)/resolve/(.*)")


class HubPlace(NamedTuple):
    """A file or a folder on the Hub."""

    # The repository's URL, and the revision and the path that follow it.
    top: str
    rest: str
    # None for a data set or a Space.
    model_id: str | None

    def is_inside(self, subfolder: str) -> bool:
        """Whether it lies in this subfolder. Only the Hub knows where the revision ends."""
        return bool(subfolder) and f"/{subfolder}/" in f"{self.rest}/"


def hub_place(url: str) -> HubPlace | None:
    """What an hf:// URL, or a link to a download from the Hub's site, names."""
    if on_web := _HUB_WEB_URL.fullmatch(public_url(url)):
        url = f"hf://{on_web[1]}@{on_web[2]}"
    match = _HUB_URL.fullmatch(url.rstrip("/"))
    if match is None:
        return None
    sort, repository, rest = match.groups(default="model")
    if sort.lower() == "model":
        return HubPlace(f"hf://{repository}", rest, repository)
    return HubPlace(f"hf://{sort}s/{repository}", rest, None)


def fetch_hub_documents(place: HubPlace, local: Path | None, downloads: Downloads) -> Path:
    """A folder with the repository's documents, at the commit that the checkpoint `local` is from."""
    commit = downloads.version_of(local) if local else None
    revision = f"@{commit}" if commit else place.rest.partition("/")[0]

    def pick(names: list[str]) -> list[str]:
        # A pipeline's index shows that the licences in its subfolders are the model's.
        picked = {PIPELINE_INDEX}.intersection(names)
        for name in names:
            folder, _, file = name.rpartition("/")
            if ("/" not in folder and is_document(name)) or (place.is_inside(folder) and is_document(file)):
                picked.add(name)
        return sorted(picked)

    layout = ChosenFiles(digest_json(["licenses", place.rest]), pick)
    return downloads.locate(place.top + revision, None, Activity(), layout)


def listing_beside(url: str, local: Path | None, downloads: Downloads, is_pinned: bool) -> Listing:
    """The listing of a folder that is not on the Hub. For a pinned checkpoint, it is asked for once."""
    from weightsmith.storage.remote.licenses import remote_listing

    is_folder = local is None or local.is_dir()
    return remote_listing(url, is_folder, downloads.root / STATE_FOLDER / "licenses", reuse=is_pinned)


def prefetch_documents(url: str, local: Path, downloads: Downloads) -> None:
    """Fetch the documents of a new download. The build goes on without them, and a release asks again."""
    with contextlib.suppress(WeightsmithError):
        if place := hub_place(url):
            fetch_hub_documents(place, local, downloads)
        elif "?" not in url:
            # A signed URL is mostly for its one file, so only a release tries the others.
            listing_beside(url, local, downloads, is_pinned=False)
