"""A release's manifest.json, and the names of the files beside it."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from weightsmith.errors import WeightsmithError
from weightsmith.findings import Finding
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
# The Hub adds the first to a repository, and a download or a clone the others. They are no part of a release.
HUB_PATHS = (".gitattributes", ".cache/huggingface", ".git")
ARCHIVE_SUFFIXES = (".tar.gz", ".zip")
# The size limit of the manifest and of the checksums. It leaves room for about a million files.
MAX_BYTES = 256_000_000


class File(msgspec.Struct, frozen=True, order=True):
    """A file of the release, or one that it was made from."""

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


class ReleasedArtifact(msgspec.Struct, frozen=True):
    """One released artifact. Its own manifest has the details."""

    format: str
    # Paths are relative to the release.
    manifest: str
    files: list[str]
    checks: dict[str, Any]
    warnings: list[Finding] = []


class Origin(msgspec.Struct, frozen=True):
    """What one part of a recipe's source says about itself."""

    # "files" is a folder of `kind.files`.
    role: Literal["checkpoint", "adapter", "files"]
    # Its repository on the Hub.
    hub_id: str | None
    # The keys of its card's front matter that still hold.
    metadata: dict[str, Any]
    # The paths of its licence files in the release.
    files: list[str]


class OwnCard(msgspec.Struct, frozen=True):
    """The content of `release.card`, with the text before and after the generated sections."""

    front_matter: str
    before: str
    after: str


class Model(msgspec.Struct, frozen=True):
    """One recipe of a release."""

    # The resolved recipe. It includes the artifacts that the released ones are made from.
    recipe: dict[str, Any]
    inputs: RecipeInputs
    artifacts: dict[str, ReleasedArtifact]
    # None in a release from before they were recorded.
    origins: list[Origin] | None = None


class Release(msgspec.Struct, frozen=True, kw_only=True):
    """The content of manifest.json. docs/reference/releases.md describes each key."""

    schema_version: int = SCHEMA_VERSION
    version: str
    weightsmith: str
    overrides: list[str]
    import_roots: list[str]
    models: dict[str, Model]
    card: OwnCard | None = None
    # The paths of the licence files that were copied in, and that are no artifact's own.
    licenses: list[str] = []
    # Every file but this manifest, the checksums and the signature.
    files: list[File]

    def files_of_artifacts(self) -> list[File]:
        """The artifacts' files and manifests, without the licences and the documents at the top."""
        licenses = set(self.licenses)
        return [file for file in self.files if "/" in file.path and file.path not in licenses]


class DamagedManifestError(WeightsmithError):
    """The manifest is corrupt or was edited. One from a newer Weightsmith raises another error."""


def release_around(path: Path) -> Path | None:
    """The folder of the release that contains this resolved path, which may be the path itself."""
    marks = (CHECKSUMS, MANIFEST, PROVENANCE)
    for folder in (path, *path.parents):
        if all((folder / name).is_file() for name in marks):
            return folder
    return None


def is_hub_snapshot(folder: Path) -> bool:
    """Whether a folder is one commit in huggingface_hub's cache, where each file is a link."""
    folder = folder.resolve()
    return folder.parent.name == "snapshots" and folder.parent.parent.name.startswith(
        ("models--", "datasets--")
    )


def json_bytes(data: Any) -> bytes:
    """`data` as the content of one of a release's JSON files."""
    text = json.dumps(msgspec.to_builtins(data), indent=1, ensure_ascii=False, allow_nan=False)
    return f"{text}\n".encode(errors="backslashreplace")


def read_limited(path: Path) -> bytes:
    """Read a file that may be a stranger's. One that is larger than MAX_BYTES is refused."""
    if path.stat().st_size > MAX_BYTES:
        raise WeightsmithError(f"{path} is larger than {MAX_BYTES:,} bytes, the limit for this file")
    return path.read_bytes()


def read_release(folder: Path) -> Release:
    """Read and validate the manifest of the release in `folder`. Its other files are not opened."""
    path = folder / MANIFEST
    try:
        data = json.loads(read_limited(path))
        _refuse_newer_schema(data, path)
        release = msgspec.convert(data, Release)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise DamagedManifestError(f"it is no release's manifest: {error}") from None
    _check_paths(release)
    return release


def _refuse_newer_schema(data: Any, path: Path) -> None:
    if not isinstance(data, dict):
        return
    version = data.get("schema_version")
    if isinstance(version, int) and version > SCHEMA_VERSION:
        raise WeightsmithError(
            f"{path} has schema_version {version}, and this Weightsmith reads up to {SCHEMA_VERSION}. "
            "Upgrade Weightsmith."
        )


def _check_paths(release: Release) -> None:
    """Every path must be inside the release, and every file that it names must have a digest."""
    listed = {file.path for file in release.files}
    if outside := sorted(name for name in listed if not stays_inside(name)):
        raise DamagedManifestError(f"it names {outside[0]!r}, which is outside the release")
    named = list(release.licenses)
    for model in release.models.values():
        for artifact in model.artifacts.values():
            named += [artifact.manifest, *artifact.files]
        for origin in model.origins or ():
            named += origin.files
    if unlisted := [name for name in named if name not in listed]:
        raise DamagedManifestError(f"it has no digest for {unlisted[0]!r}")
