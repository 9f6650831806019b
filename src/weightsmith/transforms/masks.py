"""Masks at the source: torch's prune pairs, hard masks and soft ones. Every format sees the same ticket."""

import math
from collections.abc import Mapping

from weightsmith.errors import WeightsmithError, listing, nearest
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.masked_tensors import HardMasked, Multiplied, SoftMasked

# Continuous sparsification keeps this copy of each weight, to rewind to.
_REWIND_COPY = "init_weight"


def merge_prune_pairs(weights: Weights) -> Weights:
    """`NAME_orig × NAME_mask` becomes `NAME`. Spectral norm's `weight_orig` has no mask, and stays."""
    stems = [name.removesuffix("_mask") for name in weights if name.endswith("_mask")]
    stems = [stem for stem in stems if f"{stem}_orig" in weights]
    if not stems:
        return weights
    products: dict[tuple[Tensor, Tensor], Tensor] = {}
    merged = {}
    for stem in stems:
        pair = weights[f"{stem}_orig"], weights[f"{stem}_mask"]
        if stem in weights:
            raise WeightsmithError(
                f"source: '{stem}' stands beside the pruning pair '{stem}_orig' and '{stem}_mask', so it is "
                "unclear which the model uses. Give one of them another name with source.rename."
            )
        _require_same_shape(f"{stem}_orig", pair[0], f"{stem}_mask", pair[1])
        merged[f"{stem}_orig"] = stem, products.setdefault(pair, Multiplied(stem, *pair))
    masks = {f"{stem}_mask" for stem in stems}
    return weights.with_tensors(
        dict(merged.get(name, (name, tensor)) for name, tensor in weights.items() if name not in masks)
    )


def apply_hard_masks(
    weights: Weights, masks: Mapping[str, Tensor], targets: Mapping[str, str | None]
) -> Weights:
    """Zero what the masks zero. `targets` gives each mask's tensor, or None if that was left out.

    A tied tensor is one parameter, so a mask for any of its names holds for all of them.
    """
    masked: dict[Tensor, Tensor] = {}
    for mask_name, name in targets.items():
        if name is not None:
            tensor = weights[name]
            _require_same_shape(name, tensor, mask_name, masks[mask_name])
            masked[tensor] = HardMasked(mask_name, masked.get(tensor, tensor), masks[mask_name])
    return weights.wrap(lambda tensor: masked.get(tensor, tensor))


def apply_soft_masks(weights: Weights, soft: str, initial_value: float) -> Weights:
    """`weight × (soft > 0) / sigmoid(initial_value)`, without the soft masks and the rewind copies."""
    layers = [name.removesuffix(soft) for name in weights if f".{name}".endswith(f".{soft}")]
    if not layers:
        leaves = dict.fromkeys(name.rpartition(".")[2] for name in weights)
        match = nearest(soft, leaves.keys() - {"weight"})
        hint = f"Did you mean '{match}'?" if match else f"The layers hold: {listing(leaves, 12)}."
        raise WeightsmithError(f"source.mask.soft: no layer has a tensor named '{soft}'. {hint}")
    if soft == "weight":
        raise WeightsmithError(
            "source.mask.soft names each layer's mask, such as mask_weight, not its weight"
        )
    if initial_value < -80:
        raise WeightsmithError(
            f"source.mask.initial_value: 1 / sigmoid({initial_value:g}) is too large to scale weights by"
        )
    factor = 1 + math.exp(-initial_value)
    tensors = dict(weights)
    tickets: dict[tuple[Tensor, Tensor], Tensor] = {}
    for layer in layers:
        name = f"{layer}weight"
        if name not in weights or not weights[name].dtype.is_floating:
            raise WeightsmithError(f"source.mask.soft: '{layer}{soft}' has no floating '{name}' beside it")
        pair = weights[name], tensors.pop(f"{layer}{soft}")
        _require_same_shape(name, pair[0], f"{layer}{soft}", pair[1])
        tensors[name] = tickets.setdefault(pair, SoftMasked(name, *pair, factor))
        tensors.pop(f"{layer}{_REWIND_COPY}", None)
    return weights.with_tensors(tensors)


def soft_mask_notes(weights: Weights) -> list[str]:
    """Says so if the layers still have continuous sparsification's three tensors."""
    layers = (name.removesuffix(_REWIND_COPY) for name in weights if name.endswith(_REWIND_COPY))
    if not any(f"{layer}mask_weight" in weights and f"{layer}weight" in weights for layer in layers):
        return []
    return [
        "The layers have soft masks, and they are not applied. To apply them, set source.mask.soft to "
        "mask_weight, and source.mask.initial_value as in training."
    ]


def _require_same_shape(name: str, tensor: Tensor, mask_name: str, mask: Tensor) -> None:
    if mask.shape != tensor.shape:
        raise WeightsmithError(
            f"source: the mask '{mask_name}' has shape {list(mask.shape)}, but '{name}' has "
            f"{list(tensor.shape)}. Is the mask from another model?"
        )
