"""A web server as an origin. fsspec's own download neither resumes nor tells which content it got."""

from email.utils import parsedate
from typing import Any
from urllib.parse import quote, unquote

import aiohttp
from fsspec.asyn import sync

from weightsmith.errors import WeightsmithError
from weightsmith.storage.remote.filesystems import open_filesystem
from weightsmith.storage.remote.origins import OnProgress, share_done
from weightsmith.storage.remote.receipts import PartialFile, Receipt
from weightsmith.storage.remote.retries import ChangedError
from weightsmith.storage.urls import public_url

_VALIDATORS = ("ETag", "Last-Modified")


class WebOrigin:
    """An `Origin` for http:// and https://."""

    version: str | None = None
    used_copy = False

    def __init__(self, url: str) -> None:
        self._url = url
        self._system, self._path = open_filesystem(url)
        self._file = unquote(self._path.partition("?")[0].rpartition("/")[2])
        # The validating headers that each file had when it was fetched.
        self._validators: dict[str, dict[str, str]] = {}
        self.tags: dict[str, str] = {}

    def look_up(self) -> str:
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
        if not before:
            return False
        now = sync(self._system.loop, self._current_validators, name)
        return any(now.get(key, value) != value for key, value in before.items())

    def differs(self, receipt: Receipt) -> bool | None:
        # The server is asked even if the receipt has no tags, to see whether it can be reached.
        tags = receipt.tags or {self._file: ""}
        if any(sync(self._system.loop, self._differs, name, tag) for name, tag in tags.items()):
            return True
        if all(tags.values()):
            return False
        return None

    def read_text_file(self, name: str, limit: int) -> bytes:
        """A text file of up to `limit` bytes beside the URL's. Raises OSError if there is none."""
        content: bytes = sync(self._system.loop, self._read_text_file, name, limit)
        return content

    async def _read_text_file(self, name: str, limit: int) -> bytes:
        # Most names are not there, and this saves their error pages.
        async with await self._request("HEAD", name, {}) as response:
            if response.status == 404:
                raise FileNotFoundError(name)
        async with await self._request("GET", name, {}) as response:
            if response.status in (401, 403):
                raise PermissionError(name)
            if response.status >= 500 or response.status in (408, 429):
                response.raise_for_status()
            # For a missing file, some servers send a page, and some the one file that their query names.
            if not response.ok or response.content_type == "text/html":
                raise FileNotFoundError(name)
            content = bytearray()
            async for block in response.content.iter_any():
                content += block
                if len(content) > limit or b"\0" in block:
                    raise FileNotFoundError(name)
            return bytes(content)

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
        # Resume one byte early, because a range that starts at the file's end is refused.
        offset = max(target.size - 1, 0)
        headers = {}
        if offset:
            headers = {"Range": f"bytes={offset}-", "If-Range": target.tag or ""}
        async with await self._request("GET", name, headers) as response:
            if offset and response.status in (206, 416) and not _continues(response, target, offset):
                target.start(None)
                await self._get(name, target, on_progress)
                return
            response.raise_for_status()
            self._validators[name] = _validators(response)
            self.tags[name] = _receipt_tag(response)
            if not (offset and response.status == 206):
                offset = 0
                target.start(_strong_validator(response))
            await _save_body(response, target, offset, on_progress)

    async def _current_validators(self, name: str) -> dict[str, str]:
        """The file's validating headers now. Empty if the server won't answer a HEAD request."""
        # A URL may be signed for GET alone, or for one use. Such a server is an object store, which
        # never changes an answer half way.
        try:
            async with await self._request("HEAD", name, {}) as response:
                if response.ok:
                    return _validators(response)
                return {}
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


def _continues(response: aiohttp.ClientResponse, target: PartialFile, offset: int) -> bool:
    """Whether the answer is the rest of the content that `target` begins. Not every server heeds If-Range."""
    starts_at_offset = response.headers.get("Content-Range", "").startswith(f"bytes {offset}-")
    return starts_at_offset and _strong_validator(response) == target.tag


async def _save_body(
    response: aiohttp.ClientResponse, target: PartialFile, offset: int, on_progress: OnProgress
) -> None:
    size = None
    if response.content_length:
        size = offset + response.content_length
    with target.open_at(offset) as file:
        async for block in response.content.iter_any():
            file.write(block)
            file.flush()
            on_progress(share_done(file.tell(), size))
    # A server may send less than the rest that was asked for.
    full_size = response.headers.get("Content-Range", "").rpartition("/")[2]
    if full_size.isdigit() and target.path.stat().st_size < int(full_size):
        raise ChangedError("the server sent only a part of the file")


def _validators(response: aiohttp.ClientResponse) -> dict[str, str]:
    return {key: response.headers[key] for key in _VALIDATORS if key in response.headers}


def _receipt_tag(response: aiohttp.ClientResponse) -> str:
    """A header that will differ if the file does, as `NAME: VALUE`. Empty if there is none."""
    if tag := response.headers.get("ETag"):
        return f"ETag: {tag}"
    if date := _strong_validator(response):
        return f"Last-Modified: {date}"
    return ""


def _strong_validator(response: aiohttp.ClientResponse) -> str | None:
    """The ETag or date that proves a later range to be of the same bytes, if there is one. See RFC 9110."""
    headers = response.headers
    if headers.get("Content-Encoding", "identity") != "identity":
        return None
    if tag := headers.get("ETag"):
        if tag.startswith("W/"):
            return None
        return tag
    # A file that was written in the very second of the answer may be written again under the same date.
    modified = parsedate(headers.get("Last-Modified"))
    now = parsedate(headers.get("Date"))
    if modified and now and modified < now:
        return headers["Last-Modified"]
    return None
