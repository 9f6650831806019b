"""From the `source` key to the model's weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.find import find_weights, notes_on
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.checkpoints.search.passed_over import passed_over_notes
from weightsmith.checkpoints.search.roles import role_of
from weightsmith.checkpoints.tree import children
from weightsmith.schema.source import Source
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.mask_names import mask_targets
from weightsmith.transforms.masks import (
    apply_hard_masks,
    apply_soft_masks,
    merge_prune_pairs,
    soft_mask_notes,
)
from weightsmith.transforms.rename import idle_rule_notes, rename, renaming_for


@dataclass(frozen=True)
class LoadedSource:
    # The checkpoint's file or folder on this machine.
    path: Path
    checkpoint: Checkpoint
    # Where the weights were found; empty for the top level.
    place: str
    weights: Weights
    # Sentences for the user on what may not be as they expect. They are searched for once, on demand.
    notes: Callable[[], list[str]] = list


def load_source(source: Source, locate: Callable[[str], Path]) -> LoadedSource:
    """Open the checkpoint lazily. `locate` gives the local file for a path or URL of the recipe."""
    path = locate(source.path)
    checkpoint = open_checkpoint(path)
    mask = source.mask
    embedded = mask.key if mask and mask.path is None else None
    place, found = find_weights(checkpoint, source.weights, ignore=[embedded] if embedded else [])
    weights = merge_prune_pairs(rename(found, renaming_for(found, source)))
    if mask and mask.soft is not None and mask.initial_value is not None:
        weights = apply_soft_masks(weights, mask.soft, mask.initial_value)
    elif mask:
        masks = _hard_masks(open_checkpoint(locate(mask.path)) if mask.path else checkpoint, mask.key)
        weights = apply_hard_masks(weights, masks, mask_targets(masks, _namings(found, source, weights)))

    @cache
    def notes() -> list[str]:
        return [
            *notes_on(checkpoint, place),
            *passed_over_notes(checkpoint, place, found, masked=mask is not None),
            *soft_mask_notes(weights),
            *idle_rule_notes([*found, *found.extras], source),
        ]

    return LoadedSource(path, checkpoint, place, weights, notes)


def _hard_masks(checkpoint: Checkpoint, key: str | None) -> Weights:
    if key is None:
        # A whole checkpoint may serve as the masks' file, and then its weights are not what is wanted.
        entries = children(checkpoint.tree).items()
        keys = [name for name, entry in entries if isinstance(entry, dict) and role_of(name, entry) == "mask"]
        key = keys[0] if len(keys) == 1 else None
    return find_weights(checkpoint, key, option="source.mask.key")[1]


def _namings(found: Weights, source: Source, weights: Weights) -> list[dict[str, str | None]]:
    """The final names by those in the checkpoint, by those after `strip_prefix`, and by themselves."""
    renaming, stripping = renaming_for(found, source), renaming_for(found, replace(source, rename=()))
    original: dict[str, str | None] = {}
    for old in found:
        new = renaming(old)
        if new is None or new in weights:
            original[old] = new
        elif new.endswith("_orig"):
            # A prune pair goes by the name that it stands for.
            original[old.removesuffix("_orig")] = new.removesuffix("_orig")
    stripped = {name: new for old, new in original.items() if (name := stripping(old)) is not None}
    return [original, stripped, {name: name for name in weights}]
