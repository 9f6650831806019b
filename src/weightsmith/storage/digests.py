"""Digests of files and plain data: BLAKE3 for our own records, SHA-256 where others verify."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from blake3 import blake3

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
    with open(path, "rb", buffering=0) as file:
        while block := file.read(_BLOCK_SIZE):
            hasher.update(block)
    return hasher.hexdigest()


def sha256_file(path: Path) -> str:
    """The SHA-256 of a file's content, in hex."""
    import hashlib

    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_variable(name: str, environment: Mapping[str, str] = os.environ) -> str | None:
    """A digest of an environment variable, which may be a secret, or None if it is unset."""
    key = name.upper() if os.name == "nt" else name
    value = environment.get(key)
    if value is None:
        return None
    return digest_json([name, value])
