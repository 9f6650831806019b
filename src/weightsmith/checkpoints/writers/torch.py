"""torch's zip container, streamed, with bytes that depend only on content."""

from pathlib import Path
from typing import Any

from weightsmith.checkpoints.writers.pickle import pickle_tree
from weightsmith.checkpoints.writers.zip_archive import write_zip
from weightsmith.tensors.tensor import Tensor


def write_torch(path: Path, tree: Any, threads: int | None = None) -> None:
    """Write plain data in which `Weights` and lazy tensors may be nested.

    `Weights` become a state dict with its `_metadata`. A tensor that appears twice is stored once.
    """
    pickle, storages = pickle_tree(tree)
    # There is no .format_version: it would promise the very record layout of torch's own zip writer,
    # and without it torch looks each offset up.
    members: dict[str, Tensor | bytes] = {"archive/data.pkl": pickle, "archive/byteorder": b"little"}
    members |= {f"archive/data/{key}": tensor for key, tensor in enumerate(storages)}
    members["archive/version"] = b"3\n"
    write_zip(path, members, threads)
