"""The pin of a checkpoint on this machine."""

from pathlib import Path

from weightsmith.checkpoints.open import checkpoint_files
from weightsmith.engine.activity import Activity
from weightsmith.storage.digests import sha256_file
from weightsmith.storage.ownership import STATE_FOLDER
from weightsmith.storage.pins import Pin
from weightsmith.tensors.parallel import parallel_map

PINS = f"{STATE_FOLDER}/pins"


def checkpoint_digests(location: Path) -> dict[str, str]:
    """The SHA-256 of each of a checkpoint's files, by its name in their folder."""
    files, folder = checkpoint_files(location), location if location.is_dir() else location.parent
    names = (file.relative_to(folder).as_posix() for file in files)
    return dict(zip(names, parallel_map(sha256_file, files), strict=True))


def check_local_pin(path: str, sha256: str, root: Path, activity: Activity) -> None:
    activity.set("checking sha256")
    Pin(sha256, path, root / PINS).accept(checkpoint_digests(root / path), activity.warnings.append)
