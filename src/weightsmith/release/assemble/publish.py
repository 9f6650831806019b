"""The one place that changes the releases folder. It adds, and never replaces."""

import contextlib
import filecmp
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from weightsmith.errors import WeightsmithError, listing
from weightsmith.release.assemble.archive import has_member
from weightsmith.release.manifest import ARCHIVE_SUFFIXES, CHECKSUMS, PUBLIC_KEY, SIGNATURE
from weightsmith.release.verify.folder import compare_folder
from weightsmith.release.verify.signing import SigningKey, signature_fault
from weightsmith.storage.atomic import TEMPORARY_PREFIX, sync_path, sync_tree
from weightsmith.storage.digests import digest_json
from weightsmith.storage.ownership import Owned, discard, remove_if_empty
from weightsmith.storage.paths import portable_path

_REMEDY = "A release is never replaced: choose another release.version, or remove that one yourself."
_AS_FOUND = {"missing": "it lacks {}", "extra": "it also has {}"}


@contextlib.contextmanager
def staging(root: Path, target: Path) -> Iterator[Path]:
    """An empty folder with the name of `target`, on its file system."""
    # Each project has its own staging area, guarded by its lock. Anything found there was left by a crash.
    area = target.parent / f"{TEMPORARY_PREFIX}{digest_json(str(root))[:16]}"
    had_parent = target.parent.exists()
    discard(area)
    try:
        (area / target.name).mkdir(parents=True)
        yield area / target.name
    finally:
        discard(area)
        if not had_parent:
            remove_if_empty(target.parent)


def publish(
    folder: Path,
    digests: Mapping[str, str],
    archive: Path | None,
    key: SigningKey | None,
    target: Path,
    root: Path,
) -> bool:
    """Move in the staged folder and archive, and say whether the release is new.

    An existing release with the same content can still gain an archive or a signature.
    """
    shown = portable_path(target, root)
    exists = os.path.lexists(target) and (target.is_symlink() or not target.is_dir() or any(target.iterdir()))
    if exists:
        _require_same(target, digests, shown)
    packed = target.with_name(archive.name) if archive else None
    for old in filter(os.path.lexists, (target.with_name(target.name + each) for each in ARCHIVE_SUFFIXES)):
        if archive and old == packed:
            is_same = old.is_file() and filecmp.cmp(archive, old, shallow=False)
        else:
            # The release's folder may have been deleted, so compare with the checksums in the archive.
            is_same = exists or has_member(
                old, f"{target.name}/{CHECKSUMS}", (folder / CHECKSUMS).read_bytes()
            )
        if not is_same:
            raise WeightsmithError(f"{portable_path(old, root)} exists with other content. {_REMEDY}")
    is_signed = exists and (target / SIGNATURE).exists()
    if key and is_signed and (fault := signature_fault(target, target / SIGNATURE, key.public)):
        raise WeightsmithError(
            f"{shown} has a signature already, and {fault}. To sign it anew, remove its {SIGNATURE}."
        )
    if key and not is_signed:
        key.sign(folder)
    if not exists:
        sync_tree(folder)
        remove_if_empty(target)
        # This fails if another project has just published the same version.
        Owned(target.parent).move_in(folder, target.name)
    elif key and not is_signed:
        for name in (PUBLIC_KEY, SIGNATURE):
            sync_path(folder / name)
            if not ((target / name).is_file() and filecmp.cmp(folder / name, target / name, shallow=False)):
                Owned(target).move_in(folder / name, name)
        sync_path(target)
    if archive and packed and not os.path.lexists(packed):
        sync_path(archive)
        Owned(packed.parent).move_in(archive, packed.name)
    sync_path(target.parent)
    return not exists


def _require_same(target: Path, digests: Mapping[str, str], shown: str) -> None:
    if not target.is_dir():
        raise WeightsmithError(f"{shown} exists, and is not a folder. {_REMEDY}")
    if problems := compare_folder(target, digests):
        # Name the artifacts first. The top-level files differ only because they do.
        problems.sort(key=lambda problem: "/" not in problem.path)
        found = listing((_AS_FOUND.get(each.kind, "{} differs").format(each.path) for each in problems), 3)
        raise WeightsmithError(f"{shown} exists with other content: {found}. {_REMEDY}")
