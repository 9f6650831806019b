"""Finds the weights in a checkpoint. A place is a path of keys, with `/` between the levels."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.limits import Malformed, refusal
from weightsmith.checkpoints.plain import to_plain
from weightsmith.checkpoints.search.candidates import WeightsCandidate, likeliest, tensor_groups
from weightsmith.checkpoints.search.pitfalls import (
    refuse_partial_weights,
    swapped_ema,
    swapped_ema_findings,
)
from weightsmith.checkpoints.search.quantized import dequantized
from weightsmith.checkpoints.search.roles import Role, role_of
from weightsmith.checkpoints.search.state_dicts import Flattener, belongs_to_weights, inner_ema_variants
from weightsmith.checkpoints.tree import (
    AttributedDict,
    children,
    holds_tensors,
    is_module,
    is_tensor,
    leading_key,
)
from weightsmith.errors import WeightsmithError, listing, suggestion
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.text import counted, escape_controls, format_size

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
    if checkpoint.part:
        raise WeightsmithError(f"{checkpoint.path} {checkpoint.part}")
    skipped = list(map(_normalize, ignore))
    with _refusing_flaws(checkpoint):
        guessed = place is None
        if place is None:
            place, not_weights = _only_candidate(checkpoint, skipped, option)
            skipped += not_weights
        place = _normalize(place)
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
        if not any(isinstance(value, Tensor) for value in entries.values()):
            raise _no_tensors_at(checkpoint, place, option)
        return place, _as_weights(checkpoint, node, entries)


def candidates(checkpoint: Checkpoint, ignore: Sequence[str] = ()) -> list[WeightsCandidate]:
    """The places that `source.weights` has to choose between."""
    with _refusing_flaws(checkpoint):
        choices = likeliest(tensor_groups(checkpoint.tree, list(map(_normalize, ignore))))
    swap = swapped_ema(checkpoint)
    if swap is None:
        return choices
    true_roles: dict[str, Role] = {"state_dict": "ema", swap.raw_place: "weights"}
    return [replace(choice, role=true_roles.get(choice.place, choice.role)) for choice in choices]


def entry_at(checkpoint: Checkpoint, place: str) -> Any:
    """The entry as it is in the tree; `to_plain` makes it fit to be written."""
    with _refusing_flaws(checkpoint):
        node, _ = _resolve(checkpoint, _normalize(place), None)
    return node


def top_level_keys(checkpoint: Checkpoint) -> list[str]:
    """The keys of a checkpoint that is more than a state dict, the weights' own key among them."""
    tree = checkpoint.tree
    if is_module(tree) or is_tensor(tree):
        return []
    top = children(tree)
    others = [key for key, value in top.items() if not belongs_to_weights(key, value)]
    if not others:
        return []
    if any(candidate.place in ("", "no_ema") for candidate in candidates(checkpoint)):
        # The weights are at the top level themselves, and their names are not listed.
        return others
    return list(top)


@contextmanager
def _refusing_flaws(checkpoint: Checkpoint) -> Iterator[None]:
    """Turn a flaw that the search finds into an error that names the file."""
    try:
        yield
    except Malformed as flaw:
        raise refusal(checkpoint.path, flaw) from None


def _normalize(place: str) -> str:
    """A place as the search spells it: without outer slashes, and empty for the top level."""
    if place == ".":
        return ""
    return place.strip("/")


def _as_weights(checkpoint: Checkpoint, node: Any, entries: dict[str, Any]) -> Weights:
    """The flat entries of the state dict at `node`, with its `_metadata`."""
    tensors = {}
    extras = {}
    for name, value in entries.items():
        if not isinstance(value, Tensor):
            extras[name] = value
        elif 0 in value.shape:
            # Empty tensors are never tied, even if one object was saved under two names.
            tensors[name] = copy.copy(value)
        else:
            tensors[name] = value
    versions = None
    if isinstance(node, AttributedDict):
        versions = node.attributes.get("_metadata")
    try:
        return Weights(tensors, to_plain(children(versions)), to_plain(extras))
    except WeightsmithError as error:
        raise WeightsmithError(f"{checkpoint.path}: in the state dict, {error}") from None


def _only_candidate(checkpoint: Checkpoint, ignore: list[str], option: str) -> tuple[str, list[str]]:
    """The place of the only candidate, and the places of the tensors that are not part of it."""
    groups = tensor_groups(checkpoint.tree, ignore)
    choices = likeliest(groups)
    if not choices:
        refuse_partial_weights(checkpoint, {})
        raise _no_weights(checkpoint, option)
    if len(choices) > 1:
        hint = "".join(f" {finding.message}" for finding in swapped_ema_findings(checkpoint))
        raise WeightsmithError(
            f"{checkpoint.path} holds {len(choices)} sets of weights, and none is a safe default: "
            f"{_describe(choices)}. Choose one with {option}.{hint}"
        )
    place = choices[0].place
    others = [group for group in groups if group.place != place]
    # Any group beside weights at the top level is the training loop's. Further down, only masks are.
    if place:
        others = [group for group in others if group.role == "mask"]
    return place, [group.place for group in others]


def _resolve(checkpoint: Checkpoint, place: str, option: str | None) -> tuple[Any, str]:
    """The node at a place, and the variant of it that the place names, if any. See `inner_ema_variants`."""
    node = checkpoint.tree
    rest = place
    while rest:
        entries = children(node)
        parts = rest.split("/")
        step = leading_key(entries, parts)
        if step is None:
            if rest in inner_ema_variants(dict(entries)):
                return node, rest
            parent = place.removesuffix(rest).rstrip("/")
            raise _no_such_entry(checkpoint, parent, parts[0], node, option)
        key, parts = step
        node = entries[key]
        rest = "/".join(parts)
    return node, ""


def _no_such_entry(
    checkpoint: Checkpoint, parent: str, key: str, node: Any, option: str | None
) -> WeightsmithError:
    entries = children(node)
    where = f"under '{parent}'" if parent else "at its top level"
    message = f"{checkpoint.path} has no '{key}' {where}."
    if option:
        message = f"{option}: {message}"
    if any(name.startswith(f"{key}.") for name in entries):
        message += " Tensors' names start with it: use source.strip_prefix."
    elif entries and not parent and all(map(is_tensor, entries.values())):
        message += " It is a bare state dict."
        if option:
            message += f" Leave {option} out."
    else:
        message += suggestion(key, [escape_controls(name) for name in list(entries)[:2000]])
    return WeightsmithError(message)


def _no_tensors_at(checkpoint: Checkpoint, place: str, option: str) -> WeightsmithError:
    message = f"{option}: {checkpoint.path} has no tensors at '{place or TOP}'."
    if choices := likeliest(tensor_groups(checkpoint.tree)):
        message += f" There are some at: {_describe(choices)}."
    return WeightsmithError(message)


def _no_weights(checkpoint: Checkpoint, option: str) -> WeightsmithError:
    top = children(checkpoint.tree)
    contents = ""
    if top:
        contents = f" Its entries are {listing(map(repr, top), 8)}."
    if not holds_tensors(checkpoint.tree):
        return WeightsmithError(f"{checkpoint.path} holds no tensors.{contents}")
    if any(role_of(key, value) == "optimizer" for key, value in [("", checkpoint.tree), *top.items()]):
        what = "an optimizer's state, but no weights"
    else:
        what = "tensors, but no state dict"
    return WeightsmithError(
        f"{checkpoint.path} holds {what}.{contents} Use the model's file, or set {option}."
    )


def _describe(choices: list[WeightsCandidate]) -> str:
    descriptions = []
    for choice in choices:
        place = escape_controls(choice.place) or TOP
        descriptions.append(
            f"'{place}' ({counted(len(choice.tensors), 'tensor')}, {format_size(choice.nbytes)})"
        )
    return listing(descriptions, 12)
