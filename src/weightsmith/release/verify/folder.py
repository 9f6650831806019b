"""Verifies a folder against its own manifest, checksums and signature. It needs no project and no torch."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from weightsmith.errors import WeightsmithError, listing
from weightsmith.release.manifest import (
    CHECKSUMS,
    MANIFEST,
    PUBLIC_KEY,
    SIGNATURE,
    SIGNATURE_FILES,
    DamagedManifestError,
    Release,
    read_limited,
    read_release,
)
from weightsmith.release.verify import signing
from weightsmith.release.verify.checksums import checksums_bytes, parse_checksums
from weightsmith.storage.digests import sha256_file
from weightsmith.tensors.parallel import parallel_map
from weightsmith.text import escape_controls


@dataclass(frozen=True)
class Problem:
    kind: Literal["changed", "missing", "extra", "unreadable", "bad signature"]
    path: str
    detail: str = ""

    def __str__(self) -> str:
        # The folder may come from a stranger, so escape any control codes in its names.
        text = self.path + (f": {self.detail}" if self.detail else "")
        return f"{self.kind:8}  {escape_controls(text)}"


@dataclass
class Verification:
    # None if the manifest is damaged or missing.
    release: Release | None
    files: int
    problems: list[Problem] = field(default_factory=list)
    # "trusted" means signed with the caller's key. "valid" means signed with the key in the release.
    signature: Literal["absent", "unchecked", "bad", "valid", "trusted"] = "absent"
    fingerprint: str | None = None


def verify_release(folder: Path, key: Path | None = None, signature: Path | None = None) -> Verification:
    """With `key`, the release must be signed with it. `signature` names a signature file kept elsewhere."""
    for given in (key, signature):
        if given and not given.is_file():
            raise WeightsmithError(f"there is no file {given}")
    if signature and not key:
        raise WeightsmithError("--signature needs --key, the signer's public key")
    if key and not signing.can_sign():
        raise signing.not_installed("checking a signature")
    if key and signing.read_public_key(key) is None:
        raise WeightsmithError(
            f"{key} is not a public elliptic-curve key in PEM format. "
            "Get it from a private one with: openssl ec -in key.pem -pubout -out key.pub"
        )
    result = verify_files(folder)
    _verify_signature(result, folder, key, signature)
    return result


def verify_files(folder: Path) -> Verification:
    _require_release(folder)
    sums = read_limited(folder / CHECKSUMS) if (folder / CHECKSUMS).is_file() else b""
    listed = parse_checksums(sums)
    release, problems = None, []
    if (folder / MANIFEST).is_file():
        digest = sha256_file(folder / MANIFEST)
        try:
            release = read_release(folder) if listed.get(MANIFEST, digest) == digest else None
        except DamagedManifestError as error:
            problems.append(Problem("changed", MANIFEST, str(error)))
    if release:
        expected = {file.path: file.sha256 for file in release.files} | {MANIFEST: digest}
        expected[CHECKSUMS] = hashlib.sha256(checksums_bytes(expected)).hexdigest()
    elif MANIFEST in listed:
        # The manifest is missing or damaged, so check the files against the checksums instead.
        expected = listed | {CHECKSUMS: hashlib.sha256(sums).hexdigest()}
    else:
        raise WeightsmithError(
            f"{folder} is not a release, or is damaged past checking: "
            f"neither {MANIFEST} nor {CHECKSUMS} lists a release's files"
        )
    problems += [
        found for found in compare_folder(folder, expected) if not problems or found.path != MANIFEST
    ]
    return Verification(release, len(expected), problems)


def compare_folder(folder: Path, expected: Mapping[str, str]) -> list[Problem]:
    """How the folder differs from the expected SHA-256 digests. The signature's files are ignored."""
    present = _entries(folder)

    def compare(name: str) -> Problem | None:
        if name not in present:
            return Problem("missing", name)
        if name not in expected:
            return None if name in SIGNATURE_FILES and present[name] else Problem("extra", name)
        if not present[name]:
            return Problem("changed", name, "it is a link or a special file")
        try:
            return None if sha256_file(folder / name) == expected[name] else Problem("changed", name)
        except OSError as error:
            return Problem("unreadable", name, error.strerror or "")

    return [problem for problem in parallel_map(compare, sorted({*expected, *present})) if problem]


def _entries(folder: Path) -> dict[str, bool]:
    """Maps the path of everything but folders to whether it is a regular file. Links are not followed."""
    found, pending = {}, [""]
    while pending:
        prefix = pending.pop()
        with os.scandir(folder / prefix) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(f"{prefix}{entry.name}/")
                else:
                    found[prefix + entry.name] = entry.is_file(follow_symlinks=False)
    return found


def _require_release(folder: Path) -> None:
    if folder.is_file():
        raise WeightsmithError(f"{folder} is a file. Name a release's folder; unpack an archive first.")
    if not folder.is_dir():
        raise WeightsmithError(f"there is no folder {folder}")
    if not (folder / MANIFEST).is_file() and not (folder / CHECKSUMS).is_file():
        inside = sorted(str(path.parent) for path in folder.glob(f"*/{CHECKSUMS}"))
        hint = f" Did you mean {listing(inside)}?" if inside else ""
        raise WeightsmithError(f"{folder} is not a release: it has no {MANIFEST} and no {CHECKSUMS}.{hint}")


def _verify_signature(result: Verification, folder: Path, key: Path | None, signature: Path | None) -> None:
    signature, own_key = signature or folder / SIGNATURE, folder / PUBLIC_KEY
    fault = None
    if not signature.is_file():
        if key or own_key.exists():
            result.problems.append(Problem("missing", SIGNATURE, "nothing shows that the release was signed"))
        return
    if not signing.can_sign():
        result.signature = "unchecked"
        return
    if not key and not own_key.is_file():
        result.signature = "unchecked"
        result.problems.append(Problem("missing", PUBLIC_KEY, "give the signer's public key with --key"))
        return
    if public := signing.read_public_key(key or own_key):
        result.fingerprint = signing.fingerprint(public)
        fault = signing.signature_fault(folder, signature, public)
        if not fault and own_key.is_file() and signing.read_public_key(own_key) != public:
            result.problems.append(Problem("changed", PUBLIC_KEY, "it is not the signer's key"))
    else:
        fault = f"{PUBLIC_KEY} is no usable public key"
    result.signature = "bad" if fault else "trusted" if key else "valid"
    if fault:
        result.problems.append(Problem("bad signature", signature.name, fault))
