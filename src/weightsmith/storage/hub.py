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
from weightsmith.storage.origins import OnProgress
from weightsmith.storage.ownership import temporary_path
from weightsmith.storage.partials import PartialFile
from weightsmith.storage.receipts import Receipt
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
    def __init__(self, url: str, is_pinned: bool, use_copies: bool, earlier: Mapping[str, Path]) -> None:
        """With `use_copies`, a file that huggingface_hub's own cache holds is copied from there.

        So is one of the `earlier` files, which are given by their SHA-256.
        """
        self._earlier = earlier
        self.tags: dict[str, str] = {}
        self._url = public_url(url)
        match = _URL.fullmatch(url.rstrip("/"))
        if not match or ".." in url.split("/") or "?" in url:
            raise WeightsmithError(f"{self._url} is not of the form hf://ORG/REPO@REVISION/FILE")
        self._match, self._repository, self._kind = match, match["repository"], match["kind"] or "model"
        self._is_pinned, self._use_copies = is_pinned, use_copies
        self._folder = ""
        self.version: str | None = None
        self.used_copy = False
        # Its warnings about retries would break into the terminal's display, with signed URLs in them.
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        # A program that uses our API may have imported the client before the variable was set.
        constants.HF_HUB_DISABLE_TELEMETRY |= os.environ.get("HF_HUB_DISABLE_TELEMETRY") == "1"

    def look(self) -> str | list[str]:
        for revision, path in self._readings():
            is_settled = self._is_pinned or _COMMIT.fullmatch(revision) or constants.HF_HUB_OFFLINE
            if path and is_settled and (copy := self._copy_of(path, revision)):
                self.version = copy.parents[path.count("/")].name
                self._folder, name = posixpath.split(path)
                return name
        with self._explaining():
            path, known = self._ask()
            # The Hub's summary of a large repository names only some of its files.
            files = [path] if path in known else self._files_in(path, known, recursive=True)
            if not path or files not in ([], [path]):
                self._folder = path
                return [file.removeprefix(f"{path}/") for file in files]
            self._folder, name = posixpath.split(path)
            if files or path in (beside := self._files_in(self._folder, known, recursive=False)):
                return name
        raise WeightsmithError(
            f"{self._url}: the repository has no '{path}'.{suggestion(path, dict.fromkeys(beside + known))}"
        )

    def get(self, name: str, target: PartialFile, on_progress: OnProgress) -> None:
        # Always at the commit, so that a push in between can't mix the shards of two.
        path = posixpath.join(self._folder, name)
        if copy := self._copy_of(path, self.version):
            self.used_copy = True
            target.start(None)
            copy_file(copy, target.path)
            # That cache names a large file by its digest, and saving over the link changes it in place.
            if _fits(target.path, copy.resolve().name):
                return
        with self._explaining():
            # A new commit often leaves the weights as they were.
            if self._earlier and (
                same := self._earlier.get(get_hf_file_metadata(self._url_of(path)).etag or "")
            ):
                target.start(None)
                copy_file(same, target.path)
            elif not (target.size and target.tag == self.version and self._resume(path, target, on_progress)):
                self._download(path, target, on_progress)

    def has_changed(self, name: str) -> bool:
        return False

    def differs(self, receipt: Receipt) -> bool:
        if constants.HF_HUB_OFFLINE:
            raise WeightsmithError("HF_HUB_OFFLINE is set")
        self._ask()
        return self.version != receipt.version

    def _url_of(self, path: str) -> str:
        return hf_hub_url(self._repository, path, repo_type=self._kind, revision=self.version)

    def _download(self, path: str, target: PartialFile, on_progress: OnProgress) -> None:
        target.start(self.version)

        def keep_start() -> None:
            # The client deletes an unfinished file when it is interrupted. Under a second name it stays.
            with contextlib.suppress(OSError):
                for unfinished in () if target.path.exists() else folder.rglob("*.incomplete"):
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
                tqdm_class=_silent_bar(on_progress, keep_start),
            )
            Path(downloaded).replace(target.path)

    def _resume(self, path: str, target: PartialFile, on_progress: OnProgress) -> bool:
        """Fetch the rest of a file, and say whether the whole is right: Xet need not write in order."""
        url = self._url_of(path)
        details = get_hf_file_metadata(url)
        if details.size is None or target.size > details.size:
            return False
        with target.open_at(size := target.size) as file:
            http_get(
                url,
                file,  # type: ignore[arg-type]
                resume_size=size,
                headers=build_hf_headers(),
                expected_size=details.size,
                tqdm_class=_silent_bar(on_progress),
            )
        return _fits(target.path, details.etag or "")

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except GatedRepoError:
            prefix = constants.REPO_TYPES_URL_PREFIXES.get(self._kind, "")
            page = f"{constants.ENDPOINT}/{prefix}{self._repository}"
            remedy = (
                f"Ask for access at {page}, and check that your token may read gated repositories."
                if get_token()
                else f"Ask for access at {page}, and then log in with `hf auth login`, or set HF_TOKEN."
            )
            raise WeightsmithError(f"{self._url}: {self._repository} is gated. {remedy}") from None
        except RepositoryNotFoundError:
            raise WeightsmithError(
                f"{self._url}: the Hub has no {self._kind} {self._repository} that you may read. "
                "If it is private, log in with `hf auth login`, or set HF_TOKEN."
            ) from None
        except OfflineModeIsEnabled:
            raise WeightsmithError(f"{self._url} is not on this machine, and HF_HUB_OFFLINE is set") from None
        except LocalEntryNotFoundError as error:
            # The client reports any failure of the network so, with the true one as its cause.
            with self._explaining():
                raise error.__cause__ or error from None

    def _readings(self) -> Iterator[tuple[str, str]]:
        """Each way to split the URL into a revision and a path: a branch's name may hold slashes."""
        if not self._match["at"]:
            yield "main", self._match["path"] or ""
            return
        parts = self._match["at"].split("/")
        first = 3 if parts[0] == "refs" and len(parts) >= 3 else 1
        for count in range(first, 2 if _COMMIT.fullmatch(parts[0]) else len(parts) + 1):
            yield unquote("/".join(parts[:count])), "/".join(parts[count:])

    def _ask(self) -> tuple[str, list[str]]:
        for revision, path in self._readings():
            try:
                info = HfApi().repo_info(
                    self._repository, revision=revision, repo_type=self._kind, timeout=_ANSWER_SECONDS
                )
            except RevisionNotFoundError:
                continue
            self.version = info.sha
            return path, [file.rfilename for file in getattr(info, "siblings", None) or ()]
        raise WeightsmithError(
            f"{self._url}: {self._repository} has no branch, tag or commit '{next(self._readings())[0]}'"
        )

    def _files_in(self, folder: str, known: list[str], recursive: bool) -> list[str]:
        files = [file for file in known if not folder or file.startswith(f"{folder}/")]
        try:
            listed = HfApi().list_repo_tree(
                self._repository, folder, recursive=recursive, revision=self.version, repo_type=self._kind
            )
            files += [each.path for each in listed if isinstance(each, RepoFile)]
        except HfHubHTTPError as error:
            if error.response.status_code != 404:
                raise
        return sorted({*files})

    def _copy_of(self, path: str, revision: str | None) -> Path | None:
        if not self._use_copies:
            return None
        found = try_to_load_from_cache(self._repository, path, revision=revision, repo_type=self._kind)
        return Path(found) if isinstance(found, str) else None


def _fits(file: Path, etag: str) -> bool:
    """Only a large file's ETag is its SHA-256."""
    return not _SHA256.fullmatch(etag) or sha256_file(file) == etag


def _silent_bar(on_progress: OnProgress, on_data: Callable[[], None] = lambda: None) -> type[tqdm]:
    furthest = 0.0

    class SilentBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            # Xet has two bars for one file.
            nonlocal furthest
            on_data()
            self.n += n or 0
            if self.total:
                furthest = max(furthest, min(self.n / self.total, 1.0))
                on_progress(furthest)

    return SilentBar
