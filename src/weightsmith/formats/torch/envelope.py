"""`envelope`: the dictionary that a consumer's loader wants around the weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from weightsmith.errors import WeightsmithError
from weightsmith.schema.base import Options, Target, doc

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials

OPTIMIZER_KEY = "optimizer"


class Envelope(Options, frozen=True):
    """In each key, `/` separates levels."""

    weights: Annotated[str, doc("The key that the state dict goes under.", min_length=1)]
    copy: Annotated[tuple[str, ...], doc("Entries of the source checkpoint to bring along.")] = ()
    set: Annotated[dict[str, Any], doc("Entries with fixed values.")] = {}  # noqa: RUF012
    optimizer: Annotated[Target | None, doc("Stores a fresh optimizer's state under 'optimizer'.")] = None

    def __post_init__(self) -> None:
        owners = [
            (self.weights, "weights"),
            *((place, "copy") for place in self.copy),
            *((place, "set") for place in self.set),
            *([(OPTIMIZER_KEY, "optimizer")] if self.optimizer else []),
        ]
        for index, (place, owner) in enumerate(owners):
            if "" in place.split("/"):
                raise ValueError(f"{owner} has the key '{place}', in which a level has no name")
            for other, other_owner in owners[:index]:
                if f"{place}/".startswith(f"{other}/") or other.startswith(f"{place}/"):
                    shared = min(place, other, key=len)
                    raise ValueError(f"{other_owner} and {owner} would both write '{shared}'. Remove one.")


def copied_entries(envelope: Envelope, materials: Materials) -> dict[str, Any]:
    """What `copy` names, as plain data, by place."""
    from weightsmith.checkpoints.find import entry_at
    from weightsmith.checkpoints.plain import to_plain

    try:
        return {place: to_plain(entry_at(materials.source().checkpoint, place)) for place in envelope.copy}
    except WeightsmithError as error:
        raise WeightsmithError(f"envelope.copy: {error}") from None


def entries(envelope: Envelope, materials: Materials) -> dict[str, Any]:
    """Everything but the weights, by place, in the order of the file."""
    found = copied_entries(envelope, materials) | envelope.set
    if envelope.optimizer:
        from weightsmith.formats.torch.optimizer import fresh_optimizer_state
        from weightsmith.models.code_watch import watch

        module = materials.model().module
        with watch.separately():
            found[OPTIMIZER_KEY] = fresh_optimizer_state(envelope.optimizer, module)
    return found


def nested(by_place: Mapping[str, Any]) -> dict[str, Any]:
    """`{"a/b": 1}` as `{"a": {"b": 1}}`."""
    tree: dict[str, Any] = {}
    for place, value in by_place.items():
        *parents, leaf = place.split("/")
        level = tree
        for parent in parents:
            level = level.setdefault(parent, {})
        level[leaf] = value
    return tree
