"""The Hugging Face Hub as an origin: hf://[datasets/]ORG/REPO[@REVISION][/FILE or FOLDER]."""

import contextlib
import logging
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from huggingface_hub import (
    HfApi,
    RepoFile,
    constants,
    get_hf_file_metadata,
    get_token,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from weightsmith.errors import WeightsmithError, suggestion
from weightsmith.storage.digests import sha256_file
from weightsmith.storage.ownership import temporary_path
from weightsmith.storage.remote.origins import OnProgress
from weightsmith.storage.remote.receipts import PartialFile, Receipt
from weightsmith.storage.sharing import share_file
from weightsmith.storage.store import copy_file
from weightsmith.storage.urls import public_url

_URL = re.compile(
    r"hf://(?:(?P<kind>dataset|space|model)s/)?(?P<repository>[\w.-]+/[\w.-]+)(?:@(?P<at>[^/].*)|/(?P<path>.*))?",
    re.IGNORECASE,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_ANSWER_SECONDS = 30


class HubOrigin:
    """An `Origin` for hf://. Its version is the commit, and all files are fetched at that commit.

    With `use_copies`, a file that huggingface_hub's own cache holds is copied from there. So is one of
    `previous_files`, which are given by their SHA-256.
    """

    def __init__(
        self, url: str, is_pinned: bool, use_copies: bool, previous_files: Mapping[str, Path]
    ) -> None:
        self._url = public_url(url)
        match = _URL.fullmatch(url.rstrip("/"))
        if not match or ".." in url.split("/") or "?" in url:
            raise WeightsmithError(f"{self._url} is not of the form hf://ORG/REPO@REVISION/FILE")
        self._match = match
        self._repository = match["repository"]
        self._kind = match["kind"] or "model"
        self._is_pinned = is_pinned
        self._use_copies = use_copies
        self._previous_files = previous_files
        # The folder in the repository that the names for `get` are relative to.
        self._folder = ""
        self.version: str | None = None
        self.used_copy = False
        self.tags: dict[str, str] = {}
        # The client's warnings about retries would break into the display, with signed URLs in them.
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        # A program that uses our API may have imported the client before the variable was set.
        constants.HF_HUB_DISABLE_TELEMETRY |= os.environ.get("HF_HUB_DISABLE_TELEMETRY") == "1"

    def look_up(self) -> str | list[str]:
        if name := self._look_up_in_cache():
            return name
        with self._explain_errors():
            # The Hub's summary of a large repository names only some of its files.
            path, summary = self._resolve_revision()
            files = [path] if path in summary else self._files_in(path, summary, recursive=True)
            is_folder = not path or files not in ([], [path])
            if is_folder:
                self._folder = path
                return [file.removeprefix(f"{path}/") for file in files]
            self._folder, name = posixpath.split(path)
            if files:
                return name
            neighbours = self._files_in(self._folder, summary, recursive=False)
            if path in neighbours:
                return name
        hint = suggestion(path, dict.fromkeys(neighbours + summary))
        raise WeightsmithError(f"{self._url}: the repository has no '{path}'.{hint}")

    def get(self, name: str, target: PartialFile, on_progress: OnProgress) -> None:
        # Always at the commit, so that a push in between can't mix the shards of two.
        path = posixpath.join(self._folder, name)
        if cached := self._cached_file(path, self.version):
            self.used_copy = True
            target.start(None)
            if not share_file(cached.resolve(), target.path):
                copy_file(cached, target.path)
            # That cache names a large file by its digest, and saving over the link changes it in place.
            if _matches_etag(target.path, cached.resolve().name):
                return
        with self._explain_errors():
            if unchanged := self._previous_file(path):
                target.start(None)
                copy_file(unchanged, target.path)
                return
            can_resume = target.size > 0 and target.tag == self.version
            if can_resume and self._resume(path, target, on_progress):
                return
            self._download(path, target, on_progress)

    def has_changed(self, name: str) -> bool:
        return False

    def differs(self, receipt: Receipt) -> bool:
        if constants.HF_HUB_OFFLINE:
            raise WeightsmithError("HF_HUB_OFFLINE is set")
        self._resolve_revision()
        return self.version != receipt.version

    def _look_up_in_cache(self) -> str | None:
        """The file's name, if the client's cache holds it and there is no need or way to ask the Hub."""
        for revision, path in self._revisions_and_paths():
            may_skip_hub = self._is_pinned or _COMMIT.fullmatch(revision) or constants.HF_HUB_OFFLINE
            if not (path and may_skip_hub):
                continue
            if cached := self._cached_file(path, revision):
                # The cache keeps it at snapshots/COMMIT/PATH.
                self.version = cached.parents[path.count("/")].name
                self._folder, name = posixpath.split(path)
                return name
        return None

    def _previous_file(self, path: str) -> Path | None:
        """The previous download's file with the same content: a new commit often leaves the weights alone."""
        if not self._previous_files:
            return None
        etag = get_hf_file_metadata(self._url_of(path)).etag
        return self._previous_files.get(etag or "")

    def _url_of(self, path: str) -> str:
        return hf_hub_url(self._repository, path, repo_type=self._kind, revision=self.version)

    def _download(self, path: str, target: PartialFile, on_progress: OnProgress) -> None:
        target.start(self.version)

        def keep_unfinished() -> None:
            # The client deletes an unfinished file when it is interrupted. Under a second name it stays.
            with contextlib.suppress(OSError):
                if target.path.exists():
                    return
                for unfinished in folder.rglob("*.incomplete"):
                    target.path.hardlink_to(unfinished)

        with temporary_path(target.scratch) as folder:
            downloaded = hf_hub_download(
                self._repository,
                path,
                repo_type=self._kind,
                revision=self.version,
                local_dir=folder / "files",
                # An empty cache, and not force_download, which would turn the client's retries off.
                cache_dir=folder / "cache",
                tqdm_class=_silent_bar(on_progress, keep_unfinished),
            )
            Path(downloaded).replace(target.path)

    def _resume(self, path: str, target: PartialFile, on_progress: OnProgress) -> bool:
        """Fetch the rest of a file, and say whether the whole is right: Xet need not write in order."""
        url = self._url_of(path)
        details = get_hf_file_metadata(url)
        if details.size is None or target.size > details.size:
            return False
        size = target.size
        with target.open_at(size) as file:
            http_get(
                url,
                file,  # type: ignore[arg-type]
                resume_size=size,
                headers=build_hf_headers(),
                expected_size=details.size,
                tqdm_class=_silent_bar(on_progress),
            )
        return _matches_etag(target.path, details.etag or "")

    @contextlib.contextmanager
    def _explain_errors(self) -> Iterator[None]:
        """Turn the client's errors about access into messages with a remedy."""
        try:
            yield
        except GatedRepoError:
            prefix = constants.REPO_TYPES_URL_PREFIXES.get(self._kind, "")
            page = f"{constants.ENDPOINT}/{prefix}{self._repository}"
            if get_token():
                remedy = f"Ask for access at {page}, and check that your token may read gated repositories."
            else:
                remedy = f"Ask for access at {page}, and then log in with `hf auth login`, or set HF_TOKEN."
            raise WeightsmithError(f"{self._url}: {self._repository} is gated. {remedy}") from None
        except RepositoryNotFoundError:
            raise WeightsmithError(
                f"{self._url}: the Hub has no {self._kind} {self._repository} that you may read. "
                "If it is private, log in with `hf auth login`, or set HF_TOKEN."
            ) from None
        except OfflineModeIsEnabled:
            raise WeightsmithError(f"{self._url} is not on this machine, and HF_HUB_OFFLINE is set") from None
        except LocalEntryNotFoundError as error:
            # The client reports every network failure as this error, with the true one as its cause.
            with self._explain_errors():
                raise error.__cause__ or error from None

    def _revisions_and_paths(self) -> Iterator[tuple[str, str]]:
        """Each way to split the URL into a revision and a path: a branch's name may hold slashes."""
        if not self._match["at"]:
            yield "main", self._match["path"] or ""
            return
        parts = self._match["at"].split("/")
        # How many of the parts the revision may take.
        if _COMMIT.fullmatch(parts[0]):
            counts = range(1, 2)
        elif parts[0] == "refs" and len(parts) >= 3:
            counts = range(3, len(parts) + 1)
        else:
            counts = range(1, len(parts) + 1)
        for count in counts:
            yield unquote("/".join(parts[:count])), "/".join(parts[count:])

    def _resolve_revision(self) -> tuple[str, list[str]]:
        """Set `version` to the URL's commit. Returns the URL's path, and the files in the Hub's summary."""
        for revision, path in self._revisions_and_paths():
            try:
                info = HfApi().repo_info(
                    self._repository, revision=revision, repo_type=self._kind, timeout=_ANSWER_SECONDS
                )
            except RevisionNotFoundError:
                continue
            self.version = info.sha
            return path, [file.rfilename for file in getattr(info, "siblings", None) or ()]
        revision, _ = next(self._revisions_and_paths())
        raise WeightsmithError(f"{self._url}: {self._repository} has no branch, tag or commit '{revision}'")

    def _files_in(self, folder: str, summary: list[str], recursive: bool) -> list[str]:
        files = [file for file in summary if not folder or file.startswith(f"{folder}/")]
        try:
            listed = HfApi().list_repo_tree(
                self._repository, folder, recursive=recursive, revision=self.version, repo_type=self._kind
            )
            files += [entry.path for entry in listed if isinstance(entry, RepoFile)]
        except HfHubHTTPError as error:
            if error.response.status_code != 404:
                raise
        return sorted(set(files))

    def _cached_file(self, path: str, revision: str | None) -> Path | None:
        """The file in huggingface_hub's own cache, if it is there and may be used."""
        if not self._use_copies:
            return None
        cached = try_to_load_from_cache(self._repository, path, revision=revision, repo_type=self._kind)
        if isinstance(cached, str):
            return Path(cached)
        return None


def _matches_etag(file: Path, etag: str) -> bool:
    """Whether a file has the content that its ETag names. Only a large file's is a SHA-256; others pass."""
    return not _SHA256.fullmatch(etag) or sha256_file(file) == etag


def _silent_bar(on_progress: OnProgress, on_data: Callable[[], None] = lambda: None) -> type[tqdm]:
    """A progress bar for the client that draws nothing, and calls these two functions instead."""
    # Xet has two bars for one file, so the share is that of the one which is furthest.
    furthest = 0.0

    class SilentBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            nonlocal furthest
            on_data()
            self.n += n or 0
            if self.total:
                furthest = max(furthest, min(self.n / self.total, 1.0))
                on_progress(furthest)

    return SilentBar
