"""From the `source` key to the model's weights.

Each checkpoint is opened, renamed, dequantized, tied and split into components. Then come the average, the
adapters, the other folds and the mask, in that order.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.find import TOP, candidates, entry_at, find_weights, top_level_keys
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.checkpoints.plain import to_plain
from weightsmith.checkpoints.search.pitfalls import checkpoint_findings, loader_findings, state_dict_findings
from weightsmith.checkpoints.search.quantized import scaled_weights
from weightsmith.checkpoints.search.roles import role_of
from weightsmith.checkpoints.search.state_dicts import plain_entries
from weightsmith.checkpoints.tree import children
from weightsmith.errors import WeightsmithError, listing
from weightsmith.findings import Finding
from weightsmith.schema.source import Fold, Source
from weightsmith.storage.urls import public_url
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.text import counted
from weightsmith.transforms.conversion import Converted, convert, unused_names
from weightsmith.transforms.header import lasting_entries, stated_ties, with_stated_dtype
from weightsmith.transforms.masks import (
    MaskedTensor,
    apply_hard_masks,
    apply_soft_masks,
    mask_targets,
    merge_prune_pairs,
    soft_mask_findings,
)
from weightsmith.transforms.rename import rename, renaming_for, unused_rename_findings
from weightsmith.transforms.source_model import SourceModel
from weightsmith.transforms.ties import apply_ties
from weightsmith.transforms.unapplied_masks import UnappliedMasks

if TYPE_CHECKING:
    from weightsmith.transforms.lora.merge import Merge


@dataclass(frozen=True)
class LoadedSource:
    """A source's weights, with the checkpoint that they come from. For an average, that is the last one."""

    # The checkpoint's file or folder on this machine.
    path: Path
    checkpoint: Checkpoint
    # Where the weights were found; empty for the top level.
    place: str
    weights: Weights
    # Returns the findings that hold for every artifact. They are searched for once, on demand.
    search_findings: Callable[[], list[Finding]] = list
    # The names of the tensors that a mask has pruned.
    masked: frozenset[str] = frozenset()
    # What merging the adapters has done, if there are any.
    merge: "Merge | None" = None
    # Adapters are merged in float32. If the base has 16 bits, these are the weights rounded to them again.
    rounded: Weights | None = None
    # Whether the checkpoint's tensors have kept their names, and are all that the file holds.
    is_plain: bool = False
    # The header's metadata without the entries that the source's steps have made false.
    lasting_metadata: Mapping[str, str] = field(default_factory=dict)
    # The tied names that only the header has, each with the name of its tensor.
    stated_ties: Mapping[str, str] = field(default_factory=dict)
    unapplied_masks: UnappliedMasks | None = None
    # For each weight that a norm was folded into, and that no mask has changed since: the norm's tensors.
    norm_parts: Mapping[str, list[Tensor]] = field(default_factory=dict)

    @cached_property
    def other_entries(self) -> list[str]:
        """The keys that stand beside the weights in the checkpoint."""
        among_weights = () if self.place else self.weights.extras
        return [
            key for key in top_level_keys(self.checkpoint) if key != self.place and key not in among_weights
        ]

    @property
    def metadata(self) -> dict[str, str]:
        """The metadata in the checkpoint's safetensors header, sorted by key."""
        return _header_of(self.checkpoint)

    def weights_for(self, dtype: str | None) -> Weights:
        """The weights for a file of this dtype, so that they are rounded once. None keeps the base's."""
        if self.merge and self.rounded is not None and dtype in (None, self.merge.rounded_to):
            return self.rounded
        return self.weights

    def findings(self, shipped: Weights | None = None, is_loaded: bool = False) -> list[Finding]:
        """What may not be as the user expects. `shipped` are the weights after keep and drop.

        `is_loaded` says that the recipe's model loads them.
        """
        if shipped is None:
            shipped = self.weights
        findings = [*self.search_findings(), *state_dict_findings(shipped)]
        if self.unapplied_masks:
            findings += self.unapplied_masks.findings(shipped)
        return findings + soft_mask_findings(self.weights, shipped, is_loaded)

    def loader_findings(self, entries: Collection[str] = ()) -> list[Finding]:
        """What the source's own loader would miss in a weights file that keeps only these other entries."""
        return loader_findings(self.checkpoint, entry_at(self.checkpoint, self.place), entries)


@dataclass(frozen=True)
class _OpenedCheckpoint:
    """One checkpoint of a source."""

    checkpoint: Checkpoint
    place: str
    # The weights as the file has them.
    stored: Weights
    # The same under the recipe's names, with pruning pairs merged and, if asked for, scales folded.
    weights: Weights
    # Whether `fold: [scales]` had anything to dequantize.
    had_scales: bool
    is_named_as_stored: bool
    findings: list[Finding]


def load_source(
    source: Source, locate: Callable[[str], Path], model: SourceModel | None = None
) -> LoadedSource:
    """Open the parts lazily, and combine them. `locate` gives the local file for a part's path or URL."""
    model = model or SourceModel()
    checkpoints = source.checkpoints()
    opened = [_open(locate(item.path), source, model) for item in checkpoints]
    last = opened[-1]
    weights = _average(source, opened)
    step_findings = [*last.findings, *_average_findings(source)]
    merge = rounded = None
    if source.lora:
        from weightsmith.transforms.lora.merge import merge_adapters

        merge = merge_adapters(weights, last.checkpoint, source, locate, model)
        weights = merge.weights
        step_findings += merge.findings
        if merge.rounded is not None:
            rounded = _apply_mask(_fold_norms(merge.rounded, source, last)[0], source, last, locate)
    unfolded = weights
    weights, fold_findings = _fold_norms(weights, source, last)
    step_findings += fold_findings
    weights = _apply_mask(weights, source, last, locate)
    masked = frozenset(name for name, tensor in weights.items() if isinstance(tensor, MaskedTensor))

    @cache
    def search_findings() -> list[Finding]:
        return [
            *step_findings,
            *checkpoint_findings(last.checkpoint, last.place, last.stored, with_masks=False),
            *unused_rename_findings([*last.stored, *last.stored.extras], source),
        ]

    path = locate(checkpoints[-1].path)
    is_plain = len(opened) == 1 and not last.place and last.is_named_as_stored and not source.ties
    metadata, ties = _lasting_header(last, source, weights)
    unapplied = None
    if source.mask is None:
        unapplied = UnappliedMasks(
            last.checkpoint, last.stored, weights, lambda: _namings(last.stored, source, weights)
        )
    return LoadedSource(
        path,
        last.checkpoint,
        last.place,
        weights,
        search_findings,
        masked,
        merge,
        rounded,
        is_plain,
        lasting_metadata=metadata,
        stated_ties=ties,
        unapplied_masks=unapplied,
        norm_parts=_norm_parts(unfolded, source, masked),
    )


def _open(path: Path, source: Source, model: SourceModel) -> _OpenedCheckpoint:
    checkpoint = open_checkpoint(path, source.member, source.variant)
    # Masks inside the checkpoint must not be taken for its weights.
    mask_places = []
    if source.mask and source.mask.path is None and source.mask.key:
        mask_places.append(source.mask.key)
    dequantize = "scales" in source.fold
    wanted = TOP if checkpoint.components and source.weights is None else source.weights
    place, stored = find_weights(checkpoint, wanted, mask_places, dequantize=dequantize)
    if wanted is None and not place:
        stored = _with_plain_entries(stored, checkpoint)
    renamed = merge_prune_pairs(rename(stored, renaming_for(stored, source)))
    weights = renamed
    if dequantize:
        from weightsmith.transforms.scales import fold_scales

        # Before the rest of `fold`, because only plain values can be averaged or take an adapter.
        weights = fold_scales(renamed, source.scale_block, model.config())
    elif source.average and (scaled := scaled_weights(weights)):
        raise WeightsmithError(
            f"source.average: {next(iter(scaled))!r} in {path} is quantized, and its scale differs from one "
            "checkpoint to the next. Set `source.fold: [scales]` to average the values that it stands for."
        )
    had_scales = weights is not renamed or "torch._utils._rebuild_qtensor" in checkpoint.classes
    weights = apply_ties(weights, source.ties)
    weights, findings = _converted(weights, checkpoint, model)
    is_named_as_stored = dict(renamed) == dict(stored)
    return _OpenedCheckpoint(checkpoint, place, stored, weights, had_scales, is_named_as_stored, findings)


def _converted(weights: Weights, checkpoint: Checkpoint, model: SourceModel) -> tuple[Weights, list[Finding]]:
    """The weights by component, where the model has components and the checkpoint is a single file."""
    if checkpoint.components:
        return weights, []
    outline = {name: (tensor.dtype.name, tensor.shape) for name, tensor in weights.items()}
    conversion = model.ask_kind("single_file_conversion", [outline], dict[str, Converted])
    if conversion is None:
        return weights, []
    findings = []
    if unused := unused_names(weights, conversion):
        message = f"No component takes {counted(len(unused), 'tensor')} of the file: {listing(unused)}."
        findings.append(Finding("unused-tensors", message))
    return convert(weights, conversion), findings


def _with_plain_entries(stored: Weights, checkpoint: Checkpoint) -> Weights:
    """Add the values that stand among the tensors at a file's top level, since its loader may read them."""
    extras = dict(stored.extras)
    for key, value in plain_entries(checkpoint.tree).items():
        # One that can't be copied stays among the checkpoint's other entries, which the manifest lists.
        with suppress(WeightsmithError):
            extras[key] = to_plain(value)
    return Weights(stored, stored.metadata, extras)


def _header_of(checkpoint: Checkpoint) -> dict[str, str]:
    if checkpoint.container == "sparse":
        # Its metadata describes only the container's own layout.
        return {}
    return dict(sorted(checkpoint.metadata.items()))


def _lasting_header(
    opened: _OpenedCheckpoint, source: Source, weights: Weights
) -> tuple[dict[str, str], dict[str, str]]:
    """The header's entries that hold for the weights, and the ties among them, under the new names."""
    header = _header_of(opened.checkpoint)
    stored_ties = stated_ties(header, opened.stored)
    ties = {}
    if stored_ties:
        renaming = renaming_for(opened.stored, source)
        for tie in stored_ties.items():
            name, stored_as = map(renaming, tie)
            if name and stored_as and name not in weights and stored_as in weights:
                ties[name] = stored_as
    others = {key: value for key, value in header.items() if key not in stored_ties}
    entries = lasting_entries(others, is_dequantized=opened.had_scales)
    if opened.had_scales:
        entries = with_stated_dtype(entries, "float32")
    return entries | ties, ties


def _average(source: Source, opened: list[_OpenedCheckpoint]) -> Weights:
    if len(opened) == 1:
        return opened[0].weights

    from weightsmith.transforms.average import Term, average

    pairs = zip(source.checkpoints(), opened, strict=True)
    return average([Term(public_url(item.path), item.share, file.weights) for item, file in pairs])


def _average_findings(source: Source) -> list[Finding]:
    """A note that counts the averaged checkpoints, because a glob easily matches more than was meant.

    It goes into manifests, which must not depend on where the checkpoints are, so it names none of them.
    """
    if not source.average:
        return []
    count = counted(len(source.checkpoints()), "checkpoint")
    return [Finding("averaged-checkpoints", f"The weights are the average of {count}.")]


def _fold_norms(weights: Weights, source: Source, opened: _OpenedCheckpoint) -> tuple[Weights, list[Finding]]:
    """The weights after `source.fold`, and a finding for each fold that changes nothing."""
    findings = []
    for kind in dict.fromkeys(source.fold):
        if kind == "scales":
            # `_open` has folded them.
            changed = opened.had_scales
        else:
            folded = _fold_norm(weights, kind, source)
            changed = folded is not weights
            weights = folded
        if not changed:
            message = f"source.fold: no tensor has {kind}, so that changes nothing."
            findings.append(Finding("nothing-to-fold", message))
    return weights, findings


def _norm_parts(unfolded: Weights, source: Source, masked: Collection[str]) -> dict[str, list[Tensor]]:
    if not source.norm_folds:
        return {}
    from weightsmith.transforms.fold import parts_by_name

    return {
        name: parts
        for name, parts in parts_by_name(unfolded, source.norm_folds).items()
        if name not in masked
    }


def _fold_norm(weights: Weights, kind: Fold, source: Source) -> Weights:
    from weightsmith.transforms.fold import fold_spectral_norm, fold_weight_norm

    if kind == "weight_norm":
        return fold_weight_norm(weights)
    return fold_spectral_norm(weights, source.spectral_dim)


def _apply_mask(
    weights: Weights, source: Source, opened: _OpenedCheckpoint, locate: Callable[[str], Path]
) -> Weights:
    mask = source.mask
    if mask is None:
        return weights
    if mask.soft is not None and mask.initial_value is not None:
        return apply_soft_masks(weights, mask.soft, mask.initial_value)
    checkpoint = opened.checkpoint
    if mask.path:
        checkpoint = open_checkpoint(locate(mask.path))
    place = mask.key
    if place is None:
        place = _place_of_masks(checkpoint, weights)
    _, masks = find_weights(checkpoint, place, option="source.mask.key")
    targets = mask_targets(masks, _namings(opened.stored, source, weights))
    return apply_hard_masks(weights, masks, targets)


def _place_of_masks(checkpoint: Checkpoint, weights: Weights) -> str | None:
    """Where the masks are in their file, or None to search for them as for weights."""
    # The masks' file may be a whole checkpoint. Then we want its masks, not its weights.
    entries = children(checkpoint.tree).items()
    keys = [name for name, entry in entries if isinstance(entry, dict) and role_of(name, entry) == "mask"]
    if len(keys) == 1:
        return keys[0]
    if _are_nested_by_layer(checkpoint, weights):
        return TOP
    return None


def _are_nested_by_layer(masks: Checkpoint, weights: Weights) -> bool:
    """Whether the masks are saved as NNI saves them: {layer: {weight: mask}}."""
    for group in candidates(masks):
        if not group.place:
            return False
        for name in group.tensors:
            if "." in name or "-" in name:
                return False
            # Then the group holds all the masks of a model that has no layers.
            if name.removesuffix("_mask") in weights:
                return False
    return True


def _namings(stored: Weights, source: Source, weights: Weights) -> list[dict[str, str | None]]:
    """Three maps to the final names: from the checkpoint's, those after `strip_prefix`, and themselves."""
    renaming = renaming_for(stored, source)
    by_stored_name: dict[str, str | None] = {}
    for old in stored:
        new = renaming(old)
        if new is None or new in weights:
            by_stored_name[old] = new
        elif new.endswith("_orig"):
            # `NAME_orig` and `NAME_mask` from torch's pruning are matched as `NAME`.
            by_stored_name[old.removesuffix("_orig")] = new.removesuffix("_orig")

    stripping = renaming_for(stored, replace(source, rename=()))
    by_stripped_name: dict[str, str | None] = {}
    for old, new in by_stored_name.items():
        stripped = stripping(old)
        if stripped is not None:
            by_stripped_name[stripped] = new
    return [by_stored_name, by_stripped_name, {name: name for name in weights}]
