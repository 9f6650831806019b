"""What a checkpoint holds beside the chosen weights that may be meant to change them."""

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.limits import Malformed
from weightsmith.checkpoints.search.candidates import Candidate, tensor_groups
from weightsmith.checkpoints.search.roles import role_of
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.weights import Weights


def passed_over_notes(checkpoint: Checkpoint, place: str, weights: Weights, masked: bool) -> list[str]:
    """`masked` says that a mask was applied, and so that the user has chosen among the masks."""
    try:
        groups = tensor_groups(checkpoint.tree, [place])
    except Malformed:
        # Only a search fails, and these weights were named.
        return []
    shapes = {tensor.shape for tensor in weights.values()}
    notes: dict[str, str] = {}
    for group in groups:
        if group.place == place or not _fits(group, shapes):
            continue
        named = not all(name.isdecimal() for name in group.tensors)
        if group.role == "mask" and named and not masked:
            notes.setdefault(
                "mask",
                f"The checkpoint has masks at {group.place!r}, and they are not applied. "
                f"To apply them, set source.mask.key to {group.place!r}.",
            )
        elif not named and _says_ema(group.place) and not _says_ema(place):
            notes.setdefault(
                "ema",
                f"These are not the averaged (EMA) weights. Those are at {group.place!r}, as a list without "
                "names: to ship them, copy them into the model and save its state dict.",
            )
    return list(notes.values())


def _fits(group: Candidate, shapes: set[tuple[int, ...]]) -> bool:
    own = {tensor.shape for tensor in group.tensors.values() if isinstance(tensor, Tensor)}
    return any(own) and own <= shapes


def _says_ema(place: str) -> bool:
    return any(role_of(key, None) == "ema" for key in place.split("/"))
