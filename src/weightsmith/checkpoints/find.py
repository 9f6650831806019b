"""Finds the weights in a checkpoint. A place is a path of keys, with `/` between the levels."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.inert import AttributedDict
from weightsmith.checkpoints.limits import Malformed, refusal
from weightsmith.checkpoints.plain import to_plain
from weightsmith.checkpoints.search.candidates import Candidate, likeliest, tensor_groups
from weightsmith.checkpoints.search.frameworks import framework_notes, refuse_partial_weights, swapped_ema
from weightsmith.checkpoints.search.quantized import dequantized
from weightsmith.checkpoints.search.roles import Role, role_of
from weightsmith.checkpoints.search.state_dicts import Flattener, belongs_to_weights, inner_ema_variants
from weightsmith.checkpoints.tree import children, holds_tensors, is_module, is_tensor
from weightsmith.errors import WeightsmithError, listing, suggestion
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.text import escape_controls
from weightsmith.units import counted, format_size

# How a recipe spells the top level.
TOP = "/"


def find_weights(
    checkpoint: Checkpoint,
    place: str | None,
    ignore: Sequence[str] = (),
    option: str = "source.weights",
    dequantize: bool = False,
) -> tuple[str, Weights]:
    """The place ("" for the top level) and the weights there. Without a place, the only candidate.

    The places in `ignore` are passed over. Messages tell the user to set `option`. torch.ao's tensors
    are refused, unless `dequantize` asks for their values.
    """
    skipped = [_normal(each) for each in ignore]
    with _searching(checkpoint):
        guessed = place is None
        if place is None:
            place, others = _only_candidate(checkpoint, skipped, option)
            skipped += others
        place = _normal(place)
        node, variant = _resolve(checkpoint, place, option)
        entries = Flattener(skipped).entries(node, place.removesuffix(variant).rstrip("/"))
        if guessed and not place:
            # Plain entries beside the tensors of a whole file are the training loop's: epoch, args.
            entries = {key: value for key, value in entries.items() if belongs_to_weights(key, value)}
        if variant:
            entries = inner_ema_variants(entries)[variant]
        if dequantize:
            entries = dequantized(entries)
        refuse_partial_weights(checkpoint, entries)
        # Empty tensors are never tied, even if one object was saved under two names.
        tensors = {
            name: copy.copy(value) if 0 in value.shape else value
            for name, value in entries.items()
            if isinstance(value, Tensor)
        }
        if not tensors:
            found = likeliest(tensor_groups(checkpoint.tree))
            hint = f" There are some at: {_described(found)}." if found else ""
            raise WeightsmithError(f"{option}: {checkpoint.path} has no tensors at '{place or TOP}'.{hint}")
        extras = {name: value for name, value in entries.items() if name not in tensors}
        versions = node.attributes.get("_metadata") if isinstance(node, AttributedDict) else None
        try:
            return place, Weights(tensors, to_plain(children(versions)), to_plain(extras))
        except WeightsmithError as error:
            raise WeightsmithError(f"{checkpoint.path}: in the state dict, {error}") from None


def candidates(checkpoint: Checkpoint, ignore: Sequence[str] = ()) -> list[Candidate]:
    """The places that `source.weights` has to choose between."""
    with _searching(checkpoint):
        found = likeliest(tensor_groups(checkpoint.tree, [_normal(each) for each in ignore]))
    swap = swapped_ema(checkpoint)
    roles: dict[str, Role] = {"state_dict": "ema", swap[1]: "weights"} if swap else {}
    return [replace(each, role=roles.get(each.place, each.role)) for each in found]


def entry_at(checkpoint: Checkpoint, place: str) -> Any:
    """The entry as it is in the tree; `to_plain` makes it fit to be written."""
    with _searching(checkpoint):
        return _resolve(checkpoint, _normal(place), None)[0]


def top_level_keys(checkpoint: Checkpoint) -> list[str]:
    """The keys of a checkpoint that is more than a state dict, the weights' own key among them."""
    tree = checkpoint.tree
    if is_module(tree) or is_tensor(tree):
        return []
    top = children(tree)
    others = [key for key, value in top.items() if not belongs_to_weights(key, value)]
    if not others:
        return []
    found = candidates(checkpoint)
    return others if any(each.place in ("", "no_ema") for each in found) else list(top)


def notes_on(checkpoint: Checkpoint, place: str) -> list[str]:
    """Sentences for someone who takes the weights at this place."""
    return framework_notes(checkpoint, entry_at(checkpoint, place))


@contextmanager
def _searching(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except Malformed as flaw:
        raise refusal(checkpoint.path, flaw) from None


def _normal(place: str) -> str:
    return "" if place == "." else place.strip("/")


def _only_candidate(checkpoint: Checkpoint, ignore: list[str], option: str) -> tuple[str, list[str]]:
    """Its place, and the places of the tensors that were found not to be weights."""
    groups = tensor_groups(checkpoint.tree, ignore)
    found = likeliest(groups)
    if len(found) == 1:
        place = found[0].place
        # What stands beside weights at the top level is the training loop's; further down only a mask is.
        return place, [
            each.place for each in groups if each.place != place and (not place or each.role == "mask")
        ]
    if found:
        notes = "".join(f" {note}" for note in framework_notes(checkpoint, None))
        raise WeightsmithError(
            f"{checkpoint.path} holds {len(found)} sets of weights, and none is a safe default: "
            f"{_described(found)}. Choose one with {option}.{notes}"
        )
    refuse_partial_weights(checkpoint, {})
    top = children(checkpoint.tree)
    has = f" Its entries are {listing(map(repr, top), 8)}." if top else ""
    if not holds_tensors(checkpoint.tree):
        raise WeightsmithError(f"{checkpoint.path} holds no tensors.{has}")
    optimizer = any(role_of(*entry) == "optimizer" for entry in [("", checkpoint.tree), *top.items()])
    what = "an optimizer's state, but no weights" if optimizer else "tensors, but no state dict"
    raise WeightsmithError(f"{checkpoint.path} holds {what}.{has} Use the model's file, or set {option}.")


def _described(found: list[Candidate]) -> str:
    return listing(
        (
            f"'{escape_controls(each.place) or TOP}' "
            f"({counted(len(each.tensors), 'tensor')}, {format_size(each.nbytes)})"
            for each in found
        ),
        12,
    )


def _resolve(checkpoint: Checkpoint, place: str, option: str | None) -> tuple[Any, str]:
    """The node at a place, and the variant of it that the last segment names, if it names one."""
    node, rest = checkpoint.tree, place
    while rest:
        inside = children(node)
        # A key may have slashes of its own.
        parts = rest.split("/")
        for count in range(len(parts), 0, -1):
            if (key := "/".join(parts[:count])) in inside:
                node, rest = inside[key], "/".join(parts[count:])
                break
        else:
            if rest in inner_ema_variants(dict(inside)):
                return node, rest
            raise _no_such_entry(checkpoint, place.removesuffix(rest).rstrip("/"), parts[0], node, option)
    return node, ""


def _no_such_entry(checkpoint: Checkpoint, parent: str, key: str, node: Any, option: str | None) -> Exception:
    inside = children(node)
    where = f"under '{parent}'" if parent else "at its top level"
    if any(name.startswith(f"{key}.") for name in inside):
        hint = " Tensors' names start with it: use source.strip_prefix."
    elif inside and not parent and all(map(is_tensor, inside.values())):
        hint = " It is a bare state dict." + (f" Leave {option} out." if option else "")
    else:
        hint = suggestion(key, [escape_controls(name) for name in list(inside)[:2000]])
    return WeightsmithError(
        f"{f'{option}: ' if option else ''}{checkpoint.path} has no '{key}' {where}.{hint}"
    )
