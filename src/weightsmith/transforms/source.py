"""From the `source` key to the model's weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from msgspec.structs import replace

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.find import TOP, candidates, find_weights, notes_on, top_level_keys
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.checkpoints.search.passed_over import passed_over_notes
from weightsmith.checkpoints.search.pitfalls import oddity_notes, stray_tensor_notes
from weightsmith.checkpoints.search.quantized import scaled_weights
from weightsmith.checkpoints.search.roles import role_of
from weightsmith.checkpoints.tree import children
from weightsmith.errors import WeightsmithError, listing
from weightsmith.schema.job import Job
from weightsmith.schema.source import Fold, Source
from weightsmith.storage.urls import public_url
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.mask_names import mask_targets
from weightsmith.transforms.masked_tensors import HardMasked, Multiplied, SoftMasked
from weightsmith.transforms.masks import (
    apply_hard_masks,
    apply_soft_masks,
    merge_prune_pairs,
    soft_mask_notes,
)
from weightsmith.transforms.rename import idle_rule_notes, rename, renaming_for
from weightsmith.units import counted

_MASKED = (HardMasked, SoftMasked, Multiplied)


@dataclass(frozen=True)
class LoadedSource:
    # The checkpoint's file or folder on this machine. Of an average, the first three are the last one's.
    path: Path
    checkpoint: Checkpoint
    # Where the weights were found; empty for the top level.
    place: str
    weights: Weights
    # Sentences for the user on what may not be as they expect. They are searched for once, on demand.
    notes: Callable[[], list[str]] = list
    # The names of the tensors that a mask has pruned.
    masked: frozenset[str] = frozenset()

    @cached_property
    def other_entries(self) -> list[str]:
        """The keys that stand beside the weights in the checkpoint."""
        return [key for key in top_level_keys(self.checkpoint) if key != self.place]

    @property
    def metadata(self) -> dict[str, str]:
        """The text in a safetensors header. The sparse container's describes only its own layout."""
        return {} if self.checkpoint.container == "sparse" else dict(sorted(self.checkpoint.metadata.items()))

    def notes_for(self, job: Job) -> list[str]:
        """The notes, and what this artifact leaves out of the header."""
        kept = job.options.get("metadata") or ()
        # Every header says which framework wrote it.
        lost = [key for key in self.metadata if key != "format" and kept != "keep" and key not in kept]
        note = (
            f"The source's header metadata is left out: {listing(lost)}. "
            "If a loader needs it, use format safetensors with `metadata: keep`."
        )
        return [*self.notes(), *([note] if lost else [])]


@dataclass(frozen=True)
class _Opened:
    """One checkpoint, with its weights under the file's own names and under the recipe's."""

    checkpoint: Checkpoint
    place: str
    found: Weights
    renamed: Weights
    had_scales: bool


def load_source(source: Source, locate: Callable[[str], Path]) -> LoadedSource:
    """Open the parts lazily, and combine them. `locate` gives the local file for a part's path or URL."""
    listed, mask = source.checkpoints(), source.mask
    opened = [_open(locate(each.path), source) for each in listed]
    last, remarks = opened[-1], _average_notes(source)
    checkpoint, place, found, weights = last.checkpoint, last.place, last.found, last.renamed
    if len(opened) > 1:
        from weightsmith.transforms.average import Term, average

        pairs = zip(listed, opened, strict=True)
        weights = average([Term(public_url(each.path), each.share, one.renamed) for each, one in pairs])
    base = weights
    for each in source.adapters():
        from weightsmith.transforms.lora.adapter import LoraAdapter
        from weightsmith.transforms.lora.merge import merge_adapter, untied_head_notes

        adapter = LoraAdapter(locate(each.path), public_url(each.path), each.scale)
        weights = merge_adapter(weights, adapter)
    if source.lora:
        remarks += untied_head_notes(base, weights)
    for kind in dict.fromkeys(source.fold):
        folded = _fold_norm(weights, kind)
        if folded is weights and not (kind == "scales" and last.had_scales):
            remarks.append(f"source.fold: no tensor has {kind}, so that changes nothing.")
        weights = folded
    if mask and mask.soft is not None and mask.initial_value is not None:
        weights = apply_soft_masks(weights, mask.soft, mask.initial_value)
    elif mask:
        masks = _hard_masks(
            open_checkpoint(locate(mask.path)) if mask.path else checkpoint, mask.key, weights
        )
        weights = apply_hard_masks(weights, masks, mask_targets(masks, _namings(found, source, weights)))

    masked = frozenset(name for name, tensor in weights.items() if isinstance(tensor, _MASKED))

    @cache
    def notes() -> list[str]:
        return [
            *remarks,
            *notes_on(checkpoint, place),
            *passed_over_notes(checkpoint, place, found, masked=mask is not None),
            *stray_tensor_notes(checkpoint, found),
            *oddity_notes(weights),
            *soft_mask_notes(weights),
            *idle_rule_notes([*found, *found.extras], source),
        ]

    return LoadedSource(locate(listed[-1].path), checkpoint, place, weights, notes, masked)


def _fold_norm(weights: Weights, kind: Fold) -> Weights:
    from weightsmith.transforms.fold import fold_spectral_norm, fold_weight_norm

    folds = {"weight_norm": fold_weight_norm, "spectral_norm": fold_spectral_norm}
    return folds[kind](weights) if kind in folds else weights


def _average_notes(source: Source) -> list[str]:
    """What a glob took in is easily not what was meant."""
    names = [public_url(each.path) for each in source.checkpoints()]
    counts = counted(len(names), "checkpoint")
    return [f"The weights are the average of {counts}: {listing(names, 8)}."] if source.average else []


def _open(path: Path, source: Source) -> _Opened:
    checkpoint = open_checkpoint(path, source.member)
    embedded = source.mask.key if source.mask and source.mask.path is None else None
    folds = "scales" in source.fold
    place, found = find_weights(checkpoint, source.weights, [embedded] if embedded else [], dequantize=folds)
    weights = stored = merge_prune_pairs(rename(found, renaming_for(found, source)))
    if folds:
        from weightsmith.transforms.scales import fold_scales

        # Before the rest of `fold`, because only plain values can be averaged or take an adapter.
        weights = fold_scales(stored)
    elif source.average and (scaled := scaled_weights(weights)):
        raise WeightsmithError(
            f"source.average: {next(iter(scaled))!r} in {path} is quantized, and its scale differs from one "
            "checkpoint to the next. Set source.fold: [scales] to average the values that it stands for."
        )
    had_scales = weights is not stored or "torch._utils._rebuild_qtensor" in checkpoint.classes
    return _Opened(checkpoint, place, found, weights, had_scales)


def _hard_masks(checkpoint: Checkpoint, key: str | None, weights: Weights) -> Weights:
    if key is None:
        # The masks' file may be a whole checkpoint. Then we want its masks, not its weights.
        entries = children(checkpoint.tree).items()
        keys = [name for name, entry in entries if isinstance(entry, dict) and role_of(name, entry) == "mask"]
        key = keys[0] if len(keys) == 1 else TOP if _are_nested_by_layer(checkpoint, weights) else None
    return find_weights(checkpoint, key, option="source.mask.key")[1]


def _are_nested_by_layer(masks: Checkpoint, weights: Weights) -> bool:
    """As NNI saves them: {layer: {weight: mask}}."""
    groups = candidates(masks)
    has_layers = all(
        group.place and not any("." in name or "-" in name for name in group.tensors) for group in groups
    )
    # A single group may as well be all the masks of a model that has no layers.
    return has_layers and not any(
        name.removesuffix("_mask") in weights for group in groups for name in group.tensors
    )


def _namings(found: Weights, source: Source, weights: Weights) -> list[dict[str, str | None]]:
    """The final names by those in the checkpoint, by those after `strip_prefix`, and by themselves."""
    renaming, stripping = renaming_for(found, source), renaming_for(found, replace(source, rename=()))
    original: dict[str, str | None] = {}
    for old in found:
        new = renaming(old)
        if new is None or new in weights:
            original[old] = new
        elif new.endswith("_orig"):
            # `NAME_orig` and `NAME_mask` from torch's pruning are matched as `NAME`.
            original[old.removesuffix("_orig")] = new.removesuffix("_orig")
    stripped = {name: new for old, new in original.items() if (name := stripping(old)) is not None}
    return [original, stripped, {name: name for name in weights}]
