"""Sources that a URL names, as local files."""

import re
from collections.abc import Callable
from pathlib import Path

from weightsmith.errors import WeightsmithError
from weightsmith.storage.atomic import replace_path, temporary_path
from weightsmith.storage.digests import digest_json

# Told what is being done, and what share of it is done if that is known.
Progress = Callable[[str, float | None], None]

_HUB_URL = re.compile(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)")


def redact(text: str) -> str:
    """`text` without the passwords and query strings of the URLs in it."""
    return re.sub(r"(\w+://)(?:[^/\s@]*@)?([^\s?'\"]*)(?:\?[^\s'\"]*)?", r"\1\2", text)


def fetch(url: str, sha256: str | None, downloads: Path, refresh: bool, progress: Progress) -> Path:
    """The local file for `url`. One that is here already is used as it is, unless `refresh` is set."""
    progress(f"downloading {redact(url)}", None)
    try:
        if hub := _HUB_URL.fullmatch(url):
            return _from_hub(hub[1], hub[2], hub[3], refresh)
        import fsspec

        target = downloads / digest_json([url, sha256])[:32] / redact(url).rpartition("/")[2]
        if refresh or not target.is_file():
            system, path = fsspec.core.url_to_fs(url)
            with temporary_path(target.parent) as temporary:
                system.get_file(path, str(temporary))
                replace_path(temporary, target)
        return target
    except Exception as error:
        raise WeightsmithError(redact(f"{url} can't be downloaded: {error}")) from None


def _from_hub(repository: str, revision: str | None, file: str, refresh: bool) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if not refresh and isinstance(here := try_to_load_from_cache(repository, file, revision=revision), str):
        return Path(here)
    return Path(hf_hub_download(repository, file, revision=revision))
