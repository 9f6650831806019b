"""A checkpoint's own pruning masks, where the recipe doesn't apply them.

Most training code keeps the masked weights at zero, and then the masks have nothing left to say. Only the
values show that, so this reads the masks and their weights, each until it meets a difference.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.search.pitfalls import is_mask_place, mask_groups
from weightsmith.errors import WeightsmithError, listing
from weightsmith.findings import Finding, Severity
from weightsmith.tensors.elements import not_zero, values
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.text import counted
from weightsmith.transforms.masks import mask_targets


class _Effect(NamedTuple):
    """What the masks at one place would do."""

    place: str
    # The tensors that they would change. Where a mask doesn't name its tensor, all that it could be for.
    changed: list[Tensor]
    # Whether `source.mask.key` can apply them.
    can_apply: bool = False
    # False for values that no weight is multiplied by, such as scores.
    is_certain: bool = True


class UnappliedMasks:
    """The masks beside the weights. `namings` gives those of `mask_targets`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        stored: Weights,
        weights: Weights,
        namings: Callable[[], Sequence[Mapping[str, str | None]]],
    ) -> None:
        self._checkpoint = checkpoint
        self._stored = stored
        self._weights = weights
        self._namings = cache(namings)

    def findings(self, shipped: Weights) -> list[Finding]:
        """A finding if the masks would change one of the `shipped` tensors."""
        for effect in sorted(self._effects, key=lambda effect: not effect.is_certain):
            changed = set(effect.changed)
            names = [name for name in shipped if self._weights.get(name) in changed]
            if not names:
                continue
            message = f"The checkpoint has masks at {effect.place!r}, and they are not applied. "
            if effect.can_apply:
                message += (
                    f"They change {counted(len(names), 'tensor')}: {listing(names, 3)}. "
                    f"To apply them, set `source.mask.key: {effect.place}`."
                )
            else:
                message += (
                    f"They may change {listing(names, 3)}. Save them as zeros and ones under their tensors' "
                    "names, and set `source.mask.path: FILE`."
                )
            return [Finding("masks-not-applied", message, None if effect.is_certain else Severity.WARNING)]
        return []

    @cached_property
    def _effects(self) -> list[_Effect]:
        groups = mask_groups(self._checkpoint, self._stored)
        return [self._effect(place, masks) for place, masks in groups.items()]

    def _effect(self, place: str, masks: Mapping[str, Tensor]) -> _Effect:
        targets = self._targets(masks)
        if targets is not None:
            changed = [tensor for mask, tensor in targets if _changes(mask, tensor)]
            if not changed or all(map(_is_hard, masks.values())):
                return _Effect(place, changed, can_apply=True)
            if all(map(_is_fractional, masks.values())):
                return _Effect(place, changed)
            # Under another key, such as `masked_model`, they are more likely a second set of weights.
            return _Effect(place, changed if is_mask_place(place) else [], is_certain=False)
        # Without names to go by, only their values say that these are masks at all.
        if all(len(mask.shape) < 2 for mask in masks.values()) or not all(map(_is_hard, masks.values())):
            return _Effect(place, [])
        changed = []
        for mask in masks.values():
            alike = [tensor for tensor in self._weights.names_by_tensor() if tensor.shape == mask.shape]
            if all(_changes(mask, tensor) for tensor in alike):
                changed += alike
        return _Effect(place, changed)

    def _targets(self, masks: Mapping[str, Tensor]) -> list[tuple[Tensor, Tensor]] | None:
        """Each mask with its tensor, or None if their names don't say which that is."""
        try:
            names = mask_targets(masks, self._namings(), require_any=False)
        except WeightsmithError:
            return None
        pairs = [(masks[mask], self._weights[name]) for mask, name in names.items() if name is not None]
        if any(mask.shape != tensor.shape for mask, tensor in pairs):
            return None
        return pairs


def _changes(mask: Tensor, tensor: Tensor) -> bool:
    """Whether the product of the two differs from the tensor."""
    for mask_chunk, chunk in zip(mask.chunks(), tensor.chunks(), strict=True):
        if (not_zero(chunk, tensor.dtype) & (values(mask_chunk, mask.dtype) != 1)).any():
            return True
    return False


def _is_fractional(mask: Tensor) -> bool:
    """Whether the mask holds only numbers from 0 to 1."""
    chunks = (values(chunk, mask.dtype) for chunk in mask.chunks())
    return all(((chunk >= 0) & (chunk <= 1)).all() for chunk in chunks)


def _is_hard(mask: Tensor) -> bool:
    """Whether the mask holds only zeros and ones."""
    chunks = (values(chunk, mask.dtype) for chunk in mask.chunks())
    return all(((chunk == 0) | (chunk == 1)).all() for chunk in chunks)
