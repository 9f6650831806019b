"""Digests of files and plain data: BLAKE3 for our own records, SHA-256 where others verify."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from blake3 import blake3

from weightsmith.progress import counting

_BLOCK_SIZE = 1 << 20


def digest_bytes(data: bytes) -> str:
    """The BLAKE3 of some bytes, in hex."""
    return blake3(data).hexdigest()


def digest_json(data: Any) -> str:
    """A digest of JSON data, in which the order of keys counts."""
    return digest_bytes(json.dumps(data).encode())


def digest_file(path: Path) -> str:
    """The BLAKE3 of a file's content, in hex."""
    hasher = blake3()
    _feed(path, hasher.update)
    return hasher.hexdigest()


def sha256_file(path: Path) -> str:
    """The SHA-256 of a file's content, in hex."""
    import hashlib

    hasher = hashlib.sha256()
    _feed(path, hasher.update)
    return hasher.hexdigest()


def digest_variable(name: str, environment: Mapping[str, str] = os.environ) -> str | None:
    """A digest of an environment variable, which may be a secret, or None if it is unset."""
    key = name.upper() if os.name == "nt" else name
    value = environment.get(key)
    if value is None:
        return None
    return digest_json([name, value])


def _feed(path: Path, update: Callable[[bytes], object]) -> None:
    with open(path, "rb", buffering=0) as file, counting(os.fstat(file.fileno()).st_size) as advance:
        while block := file.read(_BLOCK_SIZE):
            update(block)
            advance(len(block))
