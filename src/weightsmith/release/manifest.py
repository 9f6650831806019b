"""A release's manifest.json, and the names of the files beside it."""

import json
from pathlib import Path
from typing import Annotated, Any

import msgspec

from weightsmith.errors import WeightsmithError
from weightsmith.storage.paths import stays_inside

SCHEMA_VERSION = 1
MANIFEST = "manifest.json"
CHECKSUMS = "SHA256SUMS"
PROVENANCE = "provenance.intoto.json"
CARD = "README.md"
REPORT = "report.html"
SIGNATURE = "model.sig"
PUBLIC_KEY = "model.pub"
# Signing adds these files and changes nothing else, so the manifest and the checksums don't list them.
SIGNATURE_FILES = (SIGNATURE, PUBLIC_KEY)
ARCHIVE_SUFFIXES = (".tar.gz", ".zip")
# The size limit of the manifest and of the checksums. It leaves room for about a million files.
MOST_BYTES = 256_000_000


class File(msgspec.Struct, frozen=True, order=True):
    path: str
    size: int
    sha256: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]


class RecipeInputs(msgspec.Struct, frozen=True):
    """What one recipe's artifacts were made from, and checked with."""

    sources: list[File]
    code: list[File]
    # Samples, initializers and `deps`.
    data: list[File]
    libraries: dict[str, str | None]
    # Only the variables' names are kept. A value may be a secret or differ between users, and so may its
    # digest.
    environment: list[str]


class Artifact(msgspec.Struct, frozen=True):
    format: str
    # Paths are relative to the release.
    manifest: str
    files: list[str]
    checks: dict[str, Any]
    warnings: list[dict[str, str]] = []


class Model(msgspec.Struct, frozen=True):
    # The resolved recipe. It includes the artifacts that the released ones are made from.
    recipe: dict[str, Any]
    inputs: RecipeInputs
    artifacts: dict[str, Artifact]


class Release(msgspec.Struct, frozen=True, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    version: str
    weightsmith: str
    overrides: list[str]
    import_roots: list[str]
    models: dict[str, Model]
    # All but this manifest, the checksums and the signature.
    files: list[File]

    def files_of_artifacts(self) -> list[File]:
        return [file for file in self.files if "/" in file.path]


class DamagedManifestError(WeightsmithError):
    """The manifest is corrupt or was edited. One from a newer Weightsmith raises another error."""


def release_around(path: Path) -> Path | None:
    """The folder of the release that contains this resolved path, which may be the path itself."""
    marks = (CHECKSUMS, MANIFEST, PROVENANCE)
    return next((each for each in (path, *path.parents) if all((each / n).is_file() for n in marks)), None)


def json_bytes(data: Any) -> bytes:
    text = json.dumps(msgspec.to_builtins(data), indent=1, ensure_ascii=False, allow_nan=False)
    return f"{text}\n".encode(errors="backslashreplace")


def read_limited(path: Path) -> bytes:
    if path.stat().st_size > MOST_BYTES:
        raise WeightsmithError(f"{path} is larger than {MOST_BYTES:,} bytes, the limit for this file")
    return path.read_bytes()


def read_release(folder: Path) -> Release:
    path = folder / MANIFEST
    try:
        data = json.loads(read_limited(path))
        version = data.get("schema_version") if isinstance(data, dict) else None
        if isinstance(version, int) and version > SCHEMA_VERSION:
            raise WeightsmithError(
                f"{path} has schema_version {version}, and this Weightsmith reads up to {SCHEMA_VERSION}. "
                "Upgrade Weightsmith."
            )
        release = msgspec.convert(data, Release)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise DamagedManifestError(f"it is no release's manifest: {error}") from None
    listed = {file.path for file in release.files}
    if outside := sorted(name for name in listed if not stays_inside(name)):
        raise DamagedManifestError(f"it names {outside[0]!r}, which is outside the release")
    for model in release.models.values():
        for artifact in model.artifacts.values():
            if unlisted := [name for name in (artifact.manifest, *artifact.files) if name not in listed]:
                raise DamagedManifestError(f"it has no digest for {unlisted[0]!r}")
    return release
