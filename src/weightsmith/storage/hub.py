"""The Hugging Face Hub as an origin: hf://[datasets/]ORG/REPO[@REVISION][/FILE or FOLDER]."""

import logging
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from huggingface_hub import HfApi, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import tqdm

from weightsmith.errors import WeightsmithError, suggestion
from weightsmith.storage.atomic import temporary_path
from weightsmith.storage.digests import sha256_file
from weightsmith.storage.origins import OnProgress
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
    def __init__(self, url: str, is_pinned: bool, use_copies: bool) -> None:
        """With `use_copies`, a file that huggingface_hub's own cache holds is copied from there."""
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

    def look(self) -> str | list[str]:
        for revision, path in self._readings():
            is_settled = self._is_pinned or _COMMIT.fullmatch(revision) or constants.HF_HUB_OFFLINE
            if path and is_settled and (copy := self._copy_of(path, revision)):
                self.version = copy.parents[path.count("/")].name
                self._folder, name = posixpath.split(path)
                return name
        path, files = self._ask()
        if path in files:
            self._folder, name = posixpath.split(path)
            return name
        self._folder = path
        names = [posixpath.basename(file) for file in files if posixpath.dirname(file) == path]
        if not names and path:
            raise WeightsmithError(f"{self._url}: the repository has no '{path}'.{suggestion(path, files)}")
        return names

    def get(self, name: str, target: Path, on_progress: OnProgress) -> None:
        # Always at the commit, so that a push in between can't mix the shards of two.
        path = posixpath.join(self._folder, name)
        if copy := self._copy_of(path, self.version):
            self.used_copy = True
            copy_file(copy, target)
            # That cache names a large file by its digest, and saving over the link changes it in place.
            blob = copy.resolve().name
            if not _SHA256.fullmatch(blob) or sha256_file(target) == blob:
                return
        with temporary_path(target.parent) as folder:
            downloaded = hf_hub_download(
                self._repository,
                path,
                repo_type=self._kind,
                revision=self.version,
                local_dir=folder,
                force_download=True,
                tqdm_class=_silent_bar(on_progress),
            )
            Path(downloaded).replace(target)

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
            except (GatedRepoError, RepositoryNotFoundError):
                raise WeightsmithError(
                    f"{self._url}: the Hub has no {self._kind} {self._repository} that you may read. "
                    "If it is private or gated, log in with `hf auth login`, or set HF_TOKEN."
                ) from None
            except OfflineModeIsEnabled:
                raise WeightsmithError(
                    f"{self._url} is not on this machine, and HF_HUB_OFFLINE is set"
                ) from None
            self.version = info.sha
            return path, [file.rfilename for file in getattr(info, "siblings", None) or ()]
        raise WeightsmithError(
            f"{self._url}: {self._repository} has no branch, tag or commit '{next(self._readings())[0]}'"
        )

    def _copy_of(self, path: str, revision: str | None) -> Path | None:
        if not self._use_copies:
            return None
        found = try_to_load_from_cache(self._repository, path, revision=revision, repo_type=self._kind)
        return Path(found) if isinstance(found, str) else None


def _silent_bar(on_progress: OnProgress) -> type[tqdm]:
    furthest = 0.0

    class SilentBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            # Xet has two bars for one file.
            nonlocal furthest
            self.n += n or 0
            if self.total:
                furthest = max(furthest, min(self.n / self.total, 1.0))
                on_progress(furthest)

    return SilentBar
