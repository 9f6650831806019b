"""A web server as an origin. fsspec's own download neither resumes nor tells which content it got."""

from email.utils import parsedate
from typing import Any
from urllib.parse import quote, unquote

import aiohttp
from fsspec.asyn import sync

from weightsmith.errors import WeightsmithError
from weightsmith.storage.filesystems import open_filesystem
from weightsmith.storage.origins import OnProgress
from weightsmith.storage.partials import PartialFile
from weightsmith.storage.receipts import Receipt
from weightsmith.storage.transfers import ChangedError
from weightsmith.storage.urls import public_url

_VALIDATORS = ("ETag", "Last-Modified")


class WebOrigin:
    version: str | None = None
    used_copy = False

    def __init__(self, url: str) -> None:
        self._url = url
        self._system, self._path = open_filesystem(url)
        self._file = unquote(self._path.partition("?")[0].rpartition("/")[2])
        self._validators: dict[str, dict[str, str]] = {}
        self.tags: dict[str, str] = {}

    def look(self) -> str:
        if not self._file and "?" not in self._path:
            raise WeightsmithError(
                f"{public_url(self._url)} is a folder, and HTTP can't list one. "
                "Name the checkpoint, or the index of its shards."
            )
        return self._file

    def get(self, name: str, target: PartialFile, on_progress: OnProgress) -> None:
        sync(self._system.loop, self._get, name, target, on_progress)

    def has_changed(self, name: str) -> bool:
        before = self._validators[name]
        now = sync(self._system.loop, self._head, name) if before else {}
        return any(now.get(key, value) != value for key, value in before.items())

    def differs(self, receipt: Receipt) -> bool | None:
        # A receipt without tags still needs a question, to see whether the server can be reached.
        tags = receipt.tags or {self._file: ""}
        if any(sync(self._system.loop, self._differs, name, tag) for name, tag in tags.items()):
            return True
        return False if all(tags.values()) else None

    async def _differs(self, name: str, tag: str) -> bool:
        header, _, value = tag.partition(": ")
        # If-Modified-Since would miss a file that is put back with its older date, so we compare dates.
        condition = {"If-None-Match": value} if header == "ETag" else {}
        async with await self._request("HEAD", name, condition) as response:
            pass
        if not response.ok:
            # A URL may be signed for GET alone. The body is not read.
            async with await self._request("GET", name, condition | {"Range": "bytes=0-0"}) as response:
                response.raise_for_status()
        return bool(tag) and response.status != 304 and response.headers.get(header) != value

    async def _get(self, name: str, target: PartialFile, on_progress: OnProgress) -> None:
        # One byte early, because a range that starts at the file's end is refused.
        offset = max(target.size - 1, 0)
        headers = {"Range": f"bytes={offset}-", "If-Range": target.tag or ""} if offset else {}
        async with await self._request("GET", name, headers) as response:
            # Not every server heeds If-Range.
            is_rest = _tag(response) == target.tag and response.headers.get("Content-Range", "").startswith(
                f"bytes {offset}-"
            )
            if offset and response.status in (206, 416) and not is_rest:
                target.start(None)
                return await self._get(name, target, on_progress)
            response.raise_for_status()
            self._validators[name] = _validators(response)
            self.tags[name] = _receipt_tag(response)
            if not (offset and response.status == 206):
                offset = 0
                target.start(_tag(response))
            size = offset + response.content_length if response.content_length else None
            with target.open_at(offset) as file:
                async for block in response.content.iter_any():
                    file.write(block)
                    file.flush()
                    on_progress(min(file.tell() / size, 1.0) if size else None)
            # A server may send less than the rest that was asked for.
            whole = response.headers.get("Content-Range", "").rpartition("/")[2]
            if whole.isdigit() and target.path.stat().st_size < int(whole):
                raise ChangedError("the server sent only a part of the file")
            return None

    async def _head(self, name: str) -> dict[str, str]:
        # A URL may be signed for GET alone, or for one use. Such a server is an object store, which
        # never changes an answer half way.
        try:
            async with await self._request("HEAD", name, {}) as response:
                return _validators(response) if response.ok else {}
        except (aiohttp.ClientError, TimeoutError):
            return {}

    async def _request(self, method: str, name: str, headers: dict[str, str]) -> Any:
        url = self._path
        if name != self._file:
            # A token in the query usually opens the whole folder.
            path, mark, query = url.partition("?")
            url = f"{path.rpartition('/')[0]}/{quote(name)}{mark}{query}"
        options = self._system.kwargs
        # Ranges count the bytes as they are sent, so they must be sent as they are.
        headers = {"Accept-Encoding": "identity", **options.get("headers", {}), **headers}
        session = await self._system.set_session()
        return await session.request(method, self._system.encode_url(url), **options | {"headers": headers})


def _validators(response: aiohttp.ClientResponse) -> dict[str, str]:
    return {key: response.headers[key] for key in _VALIDATORS if key in response.headers}


def _receipt_tag(response: aiohttp.ClientResponse) -> str:
    """A header that will differ if the file does, as `NAME: VALUE`. Empty if there is none."""
    if tag := response.headers.get("ETag"):
        return f"ETag: {tag}"
    return f"Last-Modified: {date}" if (date := _tag(response)) else ""


def _tag(response: aiohttp.ClientResponse) -> str | None:
    """What proves that a later range is of the same bytes: a strong validator, as RFC 9110 calls it."""
    headers = response.headers
    if headers.get("Content-Encoding", "identity") != "identity":
        return None
    if tag := headers.get("ETag"):
        return None if tag.startswith("W/") else tag
    # A file that was written in the very second of the answer may be written again under the same date.
    modified, now = (parsedate(headers.get(key)) for key in ("Last-Modified", "Date"))
    return headers["Last-Modified"] if modified and now and modified < now else None
