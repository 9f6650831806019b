"""Applying pruning masks to a source: torch's prune pairs, hard masks and soft masks.

Masks are applied before any artifact is made, so every format gets the same masked weights. A masked tensor
is computed as it streams, and a masked element is +0, whatever it was.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from weightsmith.errors import WeightsmithError, listing, nearest
from weightsmith.findings import Finding
from weightsmith.tensors.dtypes import FLOAT64, DType
from weightsmith.tensors.elements import has_zero, keep_where, values
from weightsmith.tensors.tensor import Array, Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.text import counted
from weightsmith.transforms.rename import unwrapping_for

# Continuous sparsification keeps this copy of each weight, to rewind to.
_REWIND_COPY = "init_weight"


class MaskedTensor(Tensor):
    """A tensor with a mask of the same shape applied. `name` is for messages."""

    __slots__ = ("_mask", "_name", "_tensor")

    def __init__(self, name: str, tensor: Tensor, mask: Tensor) -> None:
        if not has_zero(tensor.dtype):
            raise WeightsmithError(f"source: '{name}' can't be masked: {tensor.dtype} has no zero")
        super().__init__(tensor.dtype, tensor.shape)
        self._name = name
        self._tensor = tensor
        self._mask = mask

    def _pairs(self) -> Iterator[tuple[Array, Array]]:
        for chunk, mask in zip(self._tensor.chunks(), self._mask.chunks(), strict=True):
            yield chunk, values(mask, self._mask.dtype)


class _HardMasked(MaskedTensor):
    """A tensor under a mask that must hold only zeros and ones."""

    __slots__ = ()

    def chunks(self) -> Iterator[Array]:
        for chunk, mask in self._pairs():
            kept = mask != 0
            if not _is_binary(mask, kept):
                raise WeightsmithError(
                    f"source.mask: '{self._name}' holds {mask[kept & (mask != 1)][0]:g}, but a hard mask "
                    "has only 0 and 1. Do mask.path and mask.key name the masks, or weights or scores?"
                )
            yield keep_where(chunk, kept)


class _Multiplied(MaskedTensor):
    """A tensor times its mask, as torch's pruning computes it: custom masks may hold any number."""

    __slots__ = ()

    def chunks(self) -> Iterator[Array]:
        for chunk, mask in self._pairs():
            kept = mask != 0
            if _is_binary(mask, kept):
                yield keep_where(chunk, kept)
            else:
                yield keep_where(_scaled(chunk, self.dtype, mask), kept)


class _SoftMasked(MaskedTensor):
    """A tensor times `factor` where its mask is positive, and zero elsewhere."""

    __slots__ = ("_factor",)

    def __init__(self, name: str, tensor: Tensor, mask: Tensor, factor: float) -> None:
        super().__init__(name, tensor, mask)
        self._factor = factor

    def chunks(self) -> Iterator[Array]:
        for chunk, mask in self._pairs():
            kept = keep_where(chunk, mask > 0)
            scaled = _scaled(kept, self.dtype, self._factor)
            finite = np.isfinite(values(scaled, self.dtype))
            if not finite.all() and (np.isfinite(values(kept, self.dtype)) != finite).any():
                raise WeightsmithError(
                    f"source.mask: '{self._name}' times {self._factor:.6g} overflows {self.dtype}. "
                    "Check mask.initial_value."
                )
            yield scaled


def merge_prune_pairs(weights: Weights) -> Weights:
    """Replace each `NAME_orig` and `NAME_mask` of torch's pruning with their product, `NAME`.

    Spectral norm's `weight_orig` has no mask, and stays.
    """
    stems = [name.removesuffix("_mask") for name in weights if name.endswith("_mask")]
    stems = [stem for stem in stems if f"{stem}_orig" in weights]
    if not stems:
        return weights
    # Pairs that were tied share one product, and so stay tied.
    products: dict[tuple[Tensor, Tensor], Tensor] = {}
    # The new name and tensor for each `NAME_orig`.
    merged = {}
    for stem in stems:
        original = weights[f"{stem}_orig"]
        mask = weights[f"{stem}_mask"]
        if stem in weights:
            raise WeightsmithError(
                f"source: '{stem}' stands beside the pruning pair '{stem}_orig' and '{stem}_mask', so it is "
                "unclear which the model uses. Give one of them another name with source.rename."
            )
        _require_same_shape(f"{stem}_orig", original, f"{stem}_mask", mask)
        merged[f"{stem}_orig"] = (
            stem,
            products.setdefault((original, mask), _Multiplied(stem, original, mask)),
        )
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
            masked[tensor] = _HardMasked(mask_name, masked.get(tensor, tensor), masks[mask_name])
    return weights.wrap(lambda tensor: masked.get(tensor, tensor))


def apply_soft_masks(weights: Weights, soft: str, initial_value: float) -> Weights:
    """Apply the soft masks of continuous sparsification, which each layer holds under the name `soft`.

    A weight becomes `weight × (soft > 0) / sigmoid(initial_value)`. The masks and the rewind copies go.
    """
    layers = [name.removesuffix(soft) for name in weights if f".{name}".endswith(f".{soft}")]
    if not layers:
        leaves = dict.fromkeys(name.rpartition(".")[2] for name in weights)
        hint = f"The layers hold: {listing(leaves, 12)}."
        if match := nearest(soft, leaves.keys() - {"weight"}):
            hint = f"Did you mean '{match}'?"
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
    products: dict[tuple[Tensor, Tensor], Tensor] = {}
    for layer in layers:
        name = f"{layer}weight"
        if name not in weights or not weights[name].dtype.is_floating:
            raise WeightsmithError(f"source.mask.soft: '{layer}{soft}' has no floating '{name}' beside it")
        weight = weights[name]
        mask = tensors.pop(f"{layer}{soft}")
        _require_same_shape(name, weight, f"{layer}{soft}", mask)
        tensors[name] = products.setdefault((weight, mask), _SoftMasked(name, weight, mask, factor))
        tensors.pop(f"{layer}{_REWIND_COPY}", None)
    return weights.with_tensors(tensors)


def _soft_masks(weights: Weights) -> dict[str, str]:
    """Maps each weight that has continuous sparsification's other two tensors to its mask's name."""
    layers = (name.removesuffix(_REWIND_COPY) for name in weights if name.endswith(_REWIND_COPY))
    return {
        f"{layer}weight": f"{layer}mask_weight"
        for layer in layers
        if f"{layer}mask_weight" in weights and f"{layer}weight" in weights
    }


def soft_mask_findings(
    weights: Weights, shipped: Weights | None = None, is_loaded: bool = False
) -> list[Finding]:
    """A finding if a weight is shipped that its soft mask would change.

    `is_loaded` says that a model loads the shipped tensors. If it takes their masks, it applies them too.
    """
    if shipped is None:
        shipped = weights
    pairs = _soft_masks(weights).items()
    if not any(name in shipped and not (is_loaded and mask in shipped) for name, mask in pairs):
        return []
    message = (
        "The layers have soft masks, and they are not applied. To apply them, set "
        "`source.mask: {soft: mask_weight, initial_value: VALUE}` with the initial value of training."
    )
    return [Finding("masks-not-applied", message)]


def mask_targets(
    masks: Collection[str], namings: Sequence[Mapping[str, str | None]], require_any: bool = True
) -> dict[str, str | None]:
    """The final name of the tensor that each hard mask is for, or None if that tensor was left out.

    Masks may use the names from any stage of renaming. Each of `namings` maps one stage's names to the final
    ones. The first that fits all the masks is taken, since a mixture could put a mask on the wrong layer
    when a renaming shifts numbers. With `require_any`, it is an error if all their tensors were left out.
    """
    attempts = []
    for naming in namings:
        targets = _match_masks(masks, naming)
        if len(targets) == len(masks) and any(targets.values()):
            return targets
        attempts.append(targets)
    best = max(attempts, key=len)
    unmatched = [mask for mask in masks if mask not in best]
    if not unmatched and not require_any:
        return best
    if not unmatched:
        raise WeightsmithError("source.mask: every mask is for a tensor that source.strip_prefix leaves out")
    hint = f"The tensors are {listing(namings[0])}."
    if match := nearest(unmatched[0].replace("-", "."), list(namings[0])[:2000]):
        hint = f"The nearest is '{match}'."
    raise WeightsmithError(
        f"source.mask: no tensor matches {counted(len(unmatched), 'mask')} of {len(masks):,}: "
        f"{listing(unmatched)}. {hint} Is the mask from another model?"
    )


def _match_masks(masks: Collection[str], naming: Mapping[str, str | None]) -> dict[str, str | None]:
    """The targets of those masks that `naming` has a name for. Training code spells names in many ways."""
    by_spelling: dict[str, list[str]] = {}
    for name, spelling in _spellings(naming).items():
        by_spelling.setdefault(spelling, []).append(name)
    targets = {}
    for mask, spelling in _spellings(masks).items():
        if mask in naming:
            targets[mask] = naming[mask]
            continue
        # torch's pruning buffers are often saved on their own, as `weight_mask`.
        for variant in (mask.replace("-", "."), spelling, spelling.removesuffix("_mask")):
            names = by_spelling.get(variant)
            if not names:
                continue
            if len(names) > 1:
                raise WeightsmithError(
                    f"source.mask: '{mask}' could be for any of {listing(names)}. Name it as its tensor is."
                )
            targets[mask] = naming[names[0]]
            break
    return targets


def _spellings(names: Collection[str]) -> dict[str, str]:
    """The normal spelling of each name: with dots for dashes, and without wrappers."""
    dotted = {name: name.replace("-", ".") for name in names}
    unwrap = unwrapping_for(dotted.values())
    return {name: unwrap(spelling) for name, spelling in dotted.items()}


def _is_binary(mask: Array, kept: Array) -> bool:
    """Whether the mask holds only zeros and ones. `kept` is `mask != 0`."""
    return bool(mask.dtype == bool or np.count_nonzero(mask == 1) == np.count_nonzero(kept))


def _scaled(chunk: Array, dtype: DType, factor: Array | float) -> Array:
    """The product, rounded as torch rounds it: narrow floats are multiplied in float32."""
    if not dtype.is_floating:
        return np.asarray(chunk * factor, dtype.storage)
    with np.errstate(over="ignore", invalid="ignore", under="ignore"):
        wide = np.float64 if dtype is FLOAT64 else np.float32
        product: Array = np.multiply(values(chunk, dtype), factor, dtype=wide)
        if dtype.is_native:
            return product.astype(dtype.storage, copy=False)
        import ml_dtypes

        return product.astype(getattr(ml_dtypes, dtype.name)).view(dtype.storage)


def _require_same_shape(name: str, tensor: Tensor, mask_name: str, mask: Tensor) -> None:
    if mask.shape != tensor.shape:
        raise WeightsmithError(
            f"source: the mask '{mask_name}' has shape {list(mask.shape)}, but '{name}' has "
            f"{list(tensor.shape)}. Is the mask from another model?"
        )
