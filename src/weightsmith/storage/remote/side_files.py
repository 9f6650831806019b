"""The side files of a model's folder on the Hub or in object storage. Their sizes are asked for first."""

import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from weightsmith.errors import WeightsmithError
from weightsmith.storage.paths import stays_inside
from weightsmith.storage.remote import downloads, retries
from weightsmith.storage.remote.filesystems import open_filesystem
from weightsmith.storage.side_files import Entry, ListFolder, side_files
from weightsmith.storage.urls import public_url, scheme_of


def remote_side_files(url: str, names: Collection[str], is_models_own: bool) -> list[str]:
    """The names of the side files. `names` are the folder's files, on the Hub with those of subfolders."""

    def find() -> list[str]:
        list_folder: ListFolder
        if scheme_of(url) == "hf":
            sizes = _sizes_on_hub(url)
            list_folder = functools.partial(_entries_among, {name: sizes.get(name, 0) for name in names})
        else:
            list_folder = functools.partial(entries_in_storage, *open_filesystem(url))
        return side_files(list_folder, is_models_own)

    try:
        return retries.with_retries(
            find, downloads.RETRY_SECONDS, downloads.LONGEST_WAIT_SECONDS, lambda error, seconds: None
        )
    except WeightsmithError:
        raise
    except Exception as error:
        cause = retries.describe_failure(error, url)
        raise WeightsmithError(f"the files of {public_url(url)} could not be listed: {cause}") from None


def _sizes_on_hub(url: str) -> dict[str, int]:
    """Each file's size. Empty for a mirror that lists no folders."""
    from huggingface_hub import HfApi, HfFileSystem
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.hf_api import RepoFile

    try:
        # The download has refused any URL that is no repository's.
        place: Any = HfFileSystem(skip_instance_cache=True).resolve_path(url.rstrip("/"))
        folder = place.path_in_repo
        listed = HfApi().list_repo_tree(
            place.repo_id, folder, recursive=True, revision=place.revision, repo_type=place.repo_type
        )
        files = [entry for entry in listed if isinstance(entry, RepoFile)]
    except FileNotFoundError:
        return {}
    except HfHubHTTPError as error:
        if error.response.status_code != 404:
            raise
        return {}
    return {file.path.removeprefix(f"{folder}/"): file.size for file in files}


def _entries_among(sizes: Mapping[str, int], below: str) -> set[Entry]:
    entries = set()
    for path, size in sizes.items():
        if path.startswith(below):
            name, slash, _ = path.removeprefix(below).partition("/")
            entries.add(Entry(name, None if slash else size))
    return entries


def entries_in_storage(system: Any, top: str, below: str) -> Iterator[Entry]:
    """The entries of the folder `below` in `top`, on one of fsspec's file systems."""
    folder = f"{top.rstrip('/')}/{below}".rstrip("/")
    for details in system.ls(folder, detail=True):
        # A folder's own marker has a name that ends in a slash, and an object's name can be anything.
        name = details["name"].rpartition("/")[2]
        if stays_inside(name) and name.isprintable():
            yield Entry(name, None if details["type"] == "directory" else details["size"])
