"""From the `source` key to the model's weights."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.find import find_weights
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.schema.source import Source
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.mask_names import mask_targets
from weightsmith.transforms.masks import apply_hard_masks, apply_soft_masks, merge_prune_pairs
from weightsmith.transforms.rename import Renaming, rename, renaming_for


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
    place, found = find_weights(checkpoint, source.weights, ignore=[embedded] if embedded else [])
    renaming = renaming_for(found, source)
    weights = merge_prune_pairs(rename(found, renaming))
    if mask and mask.soft is not None and mask.initial_value is not None:
        weights = apply_soft_masks(weights, mask.soft, mask.initial_value)
    elif mask:
        mask_file = open_checkpoint(locate(mask.path)) if mask.path else checkpoint
        masks = find_weights(mask_file, mask.key, option="source.mask.key")[1]
        weights = apply_hard_masks(
            weights, masks, mask_targets(masks, _final_names(found, renaming, weights))
        )
    return LoadedSource(path, checkpoint, place, weights)


def _final_names(found: Weights, renaming: Renaming, weights: Weights) -> dict[str, str | None]:
    """What became of each of the checkpoint's parameters. A prune pair counts as the one it stands for."""
    names: dict[str, str | None] = {}
    for old in found:
        new = renaming(old)
        if new is None or new in weights:
            names[old] = new
        elif new.endswith("_orig"):
            names[old.removesuffix("_orig")] = new.removesuffix("_orig")
    return names
