"""A finished download: its files, and a receipt that proves them unchanged since."""

from pathlib import Path

import msgspec

from weightsmith.storage.atomic import write_atomically
from weightsmith.storage.digests import sha256_file
from weightsmith.storage.stamps import Stamp, settled_stamp, stamp

FILES = "files"
# The number is the version. A download with another receipt is fetched again.
RECEIPT = "receipt-1.json"


class Receipt(msgspec.Struct):
    version: str | None
    # The file to open; empty for the folder.
    entry: str
    sha256: dict[str, str]
    stamps: dict[str, Stamp] = {}
    # Whether the files were read to their ends, or fit a pin.
    is_verified: bool = False
    # What the server said of each file's content, such as its ETag, by its name there. Empty if nothing.
    tags: dict[str, str] = {}


def valid_receipt(folder: Path) -> Receipt | None:
    """None unless all the files are there as they arrived. Only those that were touched are read."""
    try:
        receipt = msgspec.json.decode((folder / RECEIPT).read_bytes(), type=Receipt)
        stamps = {name: settled_stamp(folder / FILES / name) for name in receipt.sha256}
        touched = [name for name, now in stamps.items() if now is None or now != receipt.stamps.get(name)]
        if any(sha256_file(folder / FILES / name) != receipt.sha256[name] for name in touched):
            return None
    except (OSError, ValueError, msgspec.MsgspecError):
        return None
    return receipt


def write_receipt(folder: Path, receipt: Receipt, scratch: Path) -> None:
    receipt.stamps = {name: stamp(folder / FILES / name) for name in receipt.sha256}
    write_atomically(folder / RECEIPT, msgspec.json.encode(receipt), scratch)
