"""Reading the licence files and the card beside a checkpoint on a web server or in object storage."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path

import msgspec

from weightsmith.errors import WeightsmithError
from weightsmith.storage.atomic import write_atomically
from weightsmith.storage.digests import digest_json
from weightsmith.storage.licenses import LARGEST, USUAL_NAMES, Listing, is_document, read_listing
from weightsmith.storage.remote import downloads, retries
from weightsmith.storage.remote.filesystems import open_filesystem
from weightsmith.storage.remote.side_files import entries_in_storage
from weightsmith.storage.remote.web import WebOrigin
from weightsmith.storage.urls import HTTP_SCHEMES, public_url, scheme_of


def remote_listing(url: str, is_folder: bool, answers: Path, reuse: bool) -> Listing:
    """The listing of the folder that `url` is, or is in.

    The server's last answer is kept in the folder `answers`. It stands in with `reuse`, and while the server
    can't be reached, as the last download does for a checkpoint.
    """
    # The number is the version.
    saved = answers / f"{digest_json(public_url(url))[:32]}-1.msgpack"
    earlier = None
    with contextlib.suppress(OSError, msgspec.MsgspecError):
        earlier = msgspec.msgpack.decode(saved.read_bytes(), type=Listing)
    if reuse and earlier is not None:
        return earlier
    pauses = downloads.RETRY_SECONDS if earlier is None else ()
    ask = functools.partial(_ask, url, is_folder, earlier or {})
    try:
        listing = retries.with_retries(ask, pauses, downloads.LONGEST_WAIT_SECONDS)
    except Exception as error:
        if earlier is None:
            raise WeightsmithError(retries.describe_failure(error, url)) from None
        return earlier
    if listing != earlier:
        answers.mkdir(parents=True, exist_ok=True)
        write_atomically(saved, msgspec.msgpack.encode(listing))
    return listing


def _ask(url: str, is_folder: bool, earlier: Listing) -> Listing:
    if scheme_of(url) in HTTP_SCHEMES:
        origin = WebOrigin(url)
        return _try_usual_names(lambda name: origin.read_text_file(name, LARGEST), earlier)
    system, path = open_filesystem(url)
    folder = path.rstrip("/") if is_folder else path.partition("?")[0].rpartition("/")[0]

    def read(name: str) -> bytes:
        return bytes(system.cat_file(f"{folder}/{name}"))

    try:
        return read_listing(functools.partial(entries_in_storage, system, folder), read)
    except PermissionError:
        # A bucket may give out its objects, and not their names.
        return _try_usual_names(read, earlier)


def _try_usual_names(read: Callable[[str], bytes], earlier: Listing) -> Listing:
    listing: Listing = {}
    for name in USUAL_NAMES:
        try:
            content = read(name)
        except FileNotFoundError:
            continue
        except PermissionError:
            # Object stores say this of a missing file, and so does a server whose token has expired.
            if name in earlier:
                listing[name] = earlier[name]
            continue
        listing[name] = content if is_document(name) else None
    if len(listing) == len(USUAL_NAMES):
        # The server has an answer for any name.
        return {}
    return listing
