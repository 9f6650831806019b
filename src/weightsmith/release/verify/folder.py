"""Verifies a release's folder against its manifest, its SHA256SUMS and its signature.

It needs no project and no torch. SHA256SUMS has the format of GNU's sha256sum.
"""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from weightsmith.errors import WeightsmithError, listing
from weightsmith.release.manifest import (
    CHECKSUMS,
    HUB_PATHS,
    MANIFEST,
    PUBLIC_KEY,
    SIGNATURE,
    SIGNATURE_FILES,
    DamagedManifestError,
    Release,
    is_hub_snapshot,
    read_limited,
    read_release,
)
from weightsmith.release.verify import signing
from weightsmith.storage.digests import sha256_file
from weightsmith.storage.paths import is_desktop_file, stays_inside
from weightsmith.text import escape_controls
from weightsmith.threads import parallel_map

_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r"}
_UNESCAPES = {escaped: plain for plain, escaped in _ESCAPES.items()}
_LINE = re.compile(r"^(\\?)([0-9a-f]{64}) [ *](.+?)\r?$", re.MULTILINE)


@dataclass(frozen=True)
class Problem:
    """One way in which a folder is not the release that it should be."""

    kind: Literal["changed", "missing", "extra", "unreadable", "bad signature"]
    path: str
    detail: str = ""

    def __str__(self) -> str:
        text = self.path
        if self.detail:
            text += f": {self.detail}"
        # The folder may come from a stranger, so escape any control codes in its names.
        return f"{self.kind:8}  {escape_controls(text)}"


@dataclass
class Verification:
    """The result of verifying a release. It is intact if there are no problems."""

    # None if the manifest is damaged or missing.
    release: Release | None
    # How many files it should have.
    files: int
    problems: list[Problem] = field(default_factory=list)
    # "trusted" means signed with the caller's key. "valid" means signed with the key in the release.
    signature: Literal["absent", "unchecked", "bad", "valid", "trusted"] = "absent"
    fingerprint: str | None = None


def verify_release(folder: Path, key: Path | None = None, signature: Path | None = None) -> Verification:
    """Verify a release's files and its signature.

    With `key`, the release must be signed with it. `signature` names a signature file kept elsewhere.
    """
    _check_key_and_signature(key, signature)
    result = verify_files(folder)
    _verify_signature(result, folder, key, signature or folder / SIGNATURE)
    return result


def verify_files(folder: Path) -> Verification:
    """Verify a release's files, but not its signature. The manifest and the checksums check each other."""
    _require_release(folder)
    checksums = b""
    if (folder / CHECKSUMS).is_file():
        checksums = read_limited(folder / CHECKSUMS)
    listed = parse_checksums(checksums)

    release = None
    damage = None
    if (folder / MANIFEST).is_file():
        manifest_digest = sha256_file(folder / MANIFEST)
        if listed.get(MANIFEST, manifest_digest) == manifest_digest:
            try:
                release = read_release(folder)
            except DamagedManifestError as error:
                damage = Problem("changed", MANIFEST, str(error))

    if release:
        expected = {file.path: file.sha256 for file in release.files} | {MANIFEST: manifest_digest}
        expected[CHECKSUMS] = hashlib.sha256(checksums_bytes(expected)).hexdigest()
    elif MANIFEST in listed:
        # The manifest is missing or damaged, so check the files against the checksums instead.
        expected = listed | {CHECKSUMS: hashlib.sha256(checksums).hexdigest()}
    else:
        raise WeightsmithError(
            f"{folder} is not a release, or is damaged past checking: "
            f"neither {MANIFEST} nor {CHECKSUMS} lists a release's files"
        )

    problems = compare_folder(folder, expected)
    if damage:
        problems = [damage, *(problem for problem in problems if problem.path != MANIFEST)]
    return Verification(release, len(expected), problems)


def compare_folder(folder: Path, expected: Mapping[str, str]) -> list[Problem]:
    """How the folder differs from the expected SHA-256 digests. It ignores the signature and HUB_PATHS."""
    is_regular = _list_entries(folder)

    def compare(name: str) -> Problem | None:
        if name not in is_regular:
            return Problem("missing", name)
        if name not in expected:
            if (name in SIGNATURE_FILES or is_desktop_file(name)) and is_regular[name]:
                return None
            return Problem("extra", name)
        if not is_regular[name]:
            return Problem("changed", name, "it is a link or a special file")
        try:
            digest = sha256_file(folder / name)
        except OSError as error:
            return Problem("unreadable", name, error.strerror or "")
        if digest != expected[name]:
            return Problem("changed", name)
        return None

    return [problem for problem in parallel_map(compare, sorted({*expected, *is_regular})) if problem]


def checksums_bytes(digests: Mapping[str, str]) -> bytes:
    """The content of SHA256SUMS for these digests by name."""
    lines = []
    for name in sorted(digests):
        escaped = name.translate(str.maketrans(_ESCAPES))
        # A leading backslash says that the name has escapes.
        marker = "" if escaped == name else "\\"
        lines.append(f"{marker}{digests[name]}  {escaped}\n")
    return "".join(lines).encode(errors="surrogateescape")


def parse_checksums(content: bytes) -> dict[str, str]:
    """The digests by name, from the lines that are well formed and stay inside the folder."""
    digests = {}
    for is_escaped, digest, name in _LINE.findall(content.decode(errors="surrogateescape")):
        if is_escaped:
            name = re.sub(r"\\[\\nr]", lambda match: _UNESCAPES[match[0]], name)
        if stays_inside(name):
            digests[name] = digest
    return digests


def _list_entries(folder: Path) -> dict[str, bool]:
    """Map the path of everything but folders to whether it is a regular file.

    Links are not followed, but for those to files in huggingface_hub's cache.
    """
    follows_links = is_hub_snapshot(folder)
    is_regular = {}
    pending = [""]
    while pending:
        prefix = pending.pop()
        with os.scandir(folder / prefix) as entries:
            for entry in entries:
                if prefix + entry.name in HUB_PATHS:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    pending.append(f"{prefix}{entry.name}/")
                else:
                    is_regular[prefix + entry.name] = entry.is_file(follow_symlinks=follows_links)
    return is_regular


def _require_release(folder: Path) -> None:
    if folder.is_file():
        raise WeightsmithError(f"{folder} is a file. Name a release's folder; unpack an archive first.")
    if not folder.is_dir():
        raise WeightsmithError(f"there is no folder {folder}")
    if not (folder / MANIFEST).is_file() and not (folder / CHECKSUMS).is_file():
        message = f"{folder} is not a release: it has no {MANIFEST} and no {CHECKSUMS}."
        if releases := sorted(str(path.parent) for path in folder.glob(f"*/{CHECKSUMS}")):
            message += f" Did you mean {listing(releases)}?"
        raise WeightsmithError(message)


def _check_key_and_signature(key: Path | None, signature: Path | None) -> None:
    """Refuse a mistake in these arguments before any file of the release is hashed."""
    for path in (key, signature):
        if path and not path.is_file():
            raise WeightsmithError(f"there is no file {path}")
    if signature and not key:
        raise WeightsmithError("--signature needs --key, the signer's public key")
    if key and not signing.can_sign():
        raise signing.not_installed("checking a signature")
    if key and signing.read_public_key(key) is None:
        raise WeightsmithError(
            f"{key} is not a public elliptic-curve key in PEM format. "
            "Get it from a private one with: openssl ec -in key.pem -pubout -out key.pub"
        )


def _verify_signature(result: Verification, folder: Path, trusted_key: Path | None, signature: Path) -> None:
    """Check the signature against the caller's key or else the release's, and add the outcome to `result`."""
    release_key = folder / PUBLIC_KEY
    if not signature.is_file():
        if trusted_key or release_key.exists():
            result.problems.append(Problem("missing", SIGNATURE, "nothing shows that the release was signed"))
        return
    if not signing.can_sign():
        result.signature = "unchecked"
        return
    if not trusted_key and not release_key.is_file():
        result.signature = "unchecked"
        result.problems.append(Problem("missing", PUBLIC_KEY, "give the signer's public key with --key"))
        return

    public_key = signing.read_public_key(trusted_key or release_key)
    if public_key:
        result.fingerprint = signing.fingerprint(public_key)
        fault = signing.signature_fault(folder, signature, public_key)
    else:
        fault = f"{PUBLIC_KEY} is no usable public key"
    if fault:
        result.signature = "bad"
        result.problems.append(Problem("bad signature", signature.name, fault))
        return

    result.signature = "trusted" if trusted_key else "valid"
    if release_key.is_file() and signing.read_public_key(release_key) != public_key:
        result.problems.append(Problem("changed", PUBLIC_KEY, "it is not the signer's key"))
