"""What a checkpoint holds beside the chosen weights that may be meant to change them."""

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.limits import Malformed
from weightsmith.checkpoints.search.candidates import Candidate, tensor_groups
from weightsmith.checkpoints.search.roles import role_of
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.weights import Weights


def passed_over_notes(checkpoint: Checkpoint, place: str, weights: Weights, masked: bool) -> list[str]:
    """`masked` says that a mask was applied, and so that the user has chosen among the masks."""
    notes = []
    if not masked and (masks := mask_place(checkpoint, place, weights)):
        notes.append(
            f"The checkpoint has masks at {masks!r}, and they are not applied. "
            f"To apply them, set source.mask.key to {masks!r}."
        )
    lists = (group for group in _beside(checkpoint, place, weights) if not _is_named(group))
    if not _says_ema(place) and (ema := next((each.place for each in lists if _says_ema(each.place)), None)):
        notes.append(
            f"These are not the averaged (EMA) weights. Those are at {ema!r}, as a list without "
            "names: to ship them, copy them into the model and save its state dict."
        )
    return notes


def mask_place(checkpoint: Checkpoint, place: str, weights: Weights) -> str | None:
    """Where the checkpoint has masks for the weights at `place`. They may be nested by layer below that."""
    for group in _beside(checkpoint, place, weights):
        if group.role == "mask" and _is_named(group):
            keys = group.place.split("/")
            ends = [at + 1 for at, key in enumerate(keys) if role_of(key, None) == "mask"]
            by_layer = ends and group.tensors.keys() <= {"weight", "bias"}
            return "/".join(keys[: ends[-1]]) if by_layer else group.place
    return None


def _beside(checkpoint: Checkpoint, place: str, weights: Weights) -> list[Candidate]:
    """The other groups of tensors that are shaped like the weights."""
    try:
        groups = tensor_groups(checkpoint.tree, [place])
    except Malformed:
        # The search failed, but the recipe names the weights itself, so that is no error.
        return []
    shapes = {tensor.shape for tensor in weights.values()}
    return [group for group in groups if group.place != place and _fits(group, shapes)]


def _is_named(group: Candidate) -> bool:
    return not all(name.isdecimal() for name in group.tensors)


def _fits(group: Candidate, shapes: set[tuple[int, ...]]) -> bool:
    own = {tensor.shape for tensor in group.tensors.values() if isinstance(tensor, Tensor)}
    return any(own) and own <= shapes


def _says_ema(place: str) -> bool:
    return any(role_of(key, None) == "ema" for key in place.split("/"))
