"""From the `source` key to the model's weights."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.find import find_weights
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.schema.source import Source
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.masks import apply_masks
from weightsmith.transforms.rename import rename, renaming_for


@dataclass(frozen=True)
class LoadedSource:
    # The checkpoint's file or folder on this machine.
    path: Path
    checkpoint: Checkpoint
    # Where the weights were found; empty for the top level.
    place: str
    weights: Weights


def load_source(source: Source, locate: Callable[[str], Path]) -> LoadedSource:
    """Open the checkpoint lazily. `locate` gives the local file for a path or URL of the recipe."""
    path = locate(source.path)
    checkpoint = open_checkpoint(path)
    mask = source.mask
    embedded = mask.key if mask and mask.path is None else None
    place, weights = find_weights(checkpoint, source.weights, ignore=[embedded] if embedded else [])
    renaming = renaming_for(weights, source)
    mask_file = open_checkpoint(locate(mask.path)) if mask and mask.path else checkpoint
    weights = apply_masks(rename(weights, renaming), mask, mask_file, renaming)
    return LoadedSource(path, checkpoint, place, weights)
