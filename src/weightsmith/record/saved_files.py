"""A file that the script wrote with `torch.save` or `save_file`, as a source and an artifact's keys.

The file is read back and held to the checkpoints, so it doesn't matter how the script made it.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec.structs import replace

from weightsmith.checkpoints.entries import entry, inside, plain_entry
from weightsmith.checkpoints.search.pitfalls import possible_folds
from weightsmith.checkpoints.tree import holds_tensors, is_module
from weightsmith.errors import WeightsmithError, listing
from weightsmith.record.draft import InexpressibleError, Mark
from weightsmith.record.events import Call, Save
from weightsmith.record.expressions import Expression
from weightsmith.record.matching import Match, StateDict, best_matches, globs_for, match
from weightsmith.record.origins import agrees
from weightsmith.record.values import Values
from weightsmith.tensors.digests import data_digest
from weightsmith.tensors.weights import Weights

_CASTS = ("float32", "float16", "bfloat16")


@dataclass
class SavedFile:
    found: Match
    keys: dict[str, Any]
    marks: list[Mark] = field(default_factory=list)
    # The call that made the optimizer whose fresh state the file holds.
    optimizer: Call | None = None


def describe_save(
    save: Save,
    saved: Sequence[StateDict],
    sources: Sequence[StateDict],
    optimizers: Sequence[Call],
    values: Values,
) -> SavedFile:
    """`saved` are the state dicts in the script's file, and `sources` those in what it had read by then."""
    written = max(saved, key=lambda each: _rank(each, sources))
    found = _source_of(written, sources)
    weights = found.load().weights
    result = SavedFile(found, {"format": save.format})
    result.keys |= _selection_keys(weights, written.weights, holds_extras=save.format == "torch")
    result.keys |= _cast_keys(weights, written.weights, result.marks)
    if save.format == "safetensors":
        result.keys |= _metadata_keys(found.state_dict.checkpoint.metadata, written.checkpoint.metadata)
        given = _argument(save, 2, "metadata")
        for key, text in result.keys.get("metadata", {}).items():
            result.keys["metadata"][key] = values.data(text, given and given.item(key))
    if written.place:
        result.keys["envelope"] = _envelope(save, written, result, optimizers, values)
    return result


def _entry_of(state_dict: StateDict) -> Any:
    if state_dict.place:
        return entry(state_dict.checkpoint, state_dict.place)
    return state_dict.checkpoint.tree


def _rank(state_dict: StateDict, sources: Sequence[StateDict]) -> tuple[bool, int]:
    """A sort key. A saved file's weights are the flat state dict that has the most from a checkpoint."""
    node = _entry_of(state_dict)
    is_flat = is_module(node) or state_dict.weights.keys() <= inside(node).keys()
    return is_flat, max((each.count(state_dict.fingerprints()) for each in sources), default=0)


def _source_of(written: StateDict, sources: Sequence[StateDict]) -> Match:
    tensors = written.fingerprints()
    choices = best_matches(sources, tensors)
    if not choices:
        raise InexpressibleError("its tensors are not those of any checkpoint that the script loads")
    found = match(choices[0], tensors, for_model=False)
    stored = found.names()
    changed = [name for name, each in tensors.items() if not found.state_dict.has(stored.get(name, ""), each)]
    if not changed:
        return found
    if folded := _folded(found, changed, written.weights):
        return folded
    raise InexpressibleError(
        f"its {listing(changed, 3)} are not those of {found.state_dict}. A weights file holds the source's "
        "weights, which only `source.average`, `source.lora`, `source.fold` and `prune` change"
    )


def _selection_keys(source: Weights, written: Weights, holds_extras: bool) -> dict[str, Any]:
    names = list(source)
    if holds_extras:
        names += source.extras
    kept = [name for name in names if name in written or name in written.extras]
    if len(kept) == len(names):
        return {}
    drop, keep = globs_for([name for name in names if name not in kept], names), globs_for(kept, names)
    if len(keep) < len(drop):
        return {"keep": keep}
    return {"drop": drop}


def _metadata_keys(source: Mapping[str, str], written: Mapping[str, str]) -> dict[str, Any]:
    inherited = {"format": "pt", **source}
    keys = {
        "metadata": {key: text for key, text in written.items() if inherited.get(key) != text},
        "drop_metadata": sorted(source.keys() - written.keys() - {"format"}),
    }
    return {key: value for key, value in keys.items() if value}


def _folded(found: Match, changed: list[str], written: Weights) -> Match | None:
    """The source with its norms folded, if that gives the tensors that it lacks. The values are not tried."""
    folds = tuple(each for each in possible_folds(found.state_dict.weights) if each != "scales")
    folded = Match(found.state_dict, replace(found.naming, fold=folds))
    weights = folded.load().weights
    stored = found.names()
    if all(
        name in weights and name not in stored and weights[name].shape == written[name].shape
        for name in changed
    ):
        return folded
    return None


def _cast_keys(source: Weights, written: Weights, marks: list[Mark]) -> dict[str, Any]:
    casts = {name: tensor.dtype for name, tensor in written.items() if tensor.dtype != source[name].dtype}
    if integers := [name for name in casts if not source[name].dtype.is_floating]:
        text = (
            f"the script casts integers to {casts[integers[0]].name} too ({listing(integers, 3)}). The "
            "artifact keeps their type."
        )
        marks.append(Mark("MISTAKE", "artifacts", text))
    targets = Counter(dtype.name for name, dtype in casts.items() if name not in integers)
    if not targets:
        return {}
    if len(targets) > 1 or next(iter(targets)) not in _CASTS:
        raise InexpressibleError(
            f"it casts the weights to {listing(targets)}, and `dtype` is one of {listing(_CASTS)}"
        )
    (dtype,) = targets
    keys: dict[str, Any] = {"dtype": dtype}
    floats = [name for name, tensor in written.items() if tensor.dtype.is_floating and name not in integers]
    if spared := [name for name in floats if written[name].dtype.name != dtype]:
        keys["keep_dtype"] = globs_for(spared, floats)
    return keys


def _envelope(
    save: Save, written: StateDict, result: SavedFile, optimizers: Sequence[Call], values: Values
) -> dict[str, Any]:
    values = dataclasses.replace(
        values, origins=values.origins.with_source(result.found.state_dict.checkpoint)
    )
    copied: list[str] = []
    fixed: dict[str, Any] = {}
    for place, node, expression in _entries_beside(written, _argument(save, 0, "obj")):
        try:
            value = plain_entry(node)
            is_literal = expression is not None and expression.is_literal
            origin = values.origins.written(value, expression)
            is_from_elsewhere = is_literal or origin not in (None, {"_checkpoint_": place})
            if not is_from_elsewhere and _is_in_source(result.found.state_dict, place, value):
                copied.append(place)
            elif place == "optimizer" and (optimizer := _fresh_optimizer(value, optimizers)):
                result.optimizer = optimizer
            elif holds_tensors(node):
                raise InexpressibleError("tensors that the checkpoint doesn't have there")
            else:
                fixed[place] = values.data(value, expression)
        except WeightsmithError as error:
            text = f"the entry '{place}' of {written.checkpoint.path.name} is left out: it holds {error}."
            result.marks.append(Mark("TODO", "artifacts", text))
    keys = {"weights": written.place, "copy": copied, "set": fixed}
    return {key: value for key, value in keys.items() if value}


def _argument(save: Save, position: int, name: str) -> Expression | None:
    if not (save.site and save.site.node):
        return None
    nodes = [
        *save.site.node.args[position:],
        *(each.value for each in save.site.node.keywords if each.arg == name),
    ]
    return Expression(nodes[0], save.site) if nodes else None


def _entries_beside(
    written: StateDict, expression: Expression | None
) -> Iterator[tuple[str, Any, Expression | None]]:
    """The file's entries at each level on the way to its weights."""
    node, parent = written.checkpoint.tree, ""
    for step in written.place.split("/"):
        entries = inside(node)
        for key, item in entries.items():
            if key != step:
                yield f"{parent}{key}", item, expression and expression.item(key)
        node, parent = entries.get(step), f"{parent}{step}/"
        expression = expression and expression.item(step)


def _is_in_source(source: StateDict, place: str, value: Any) -> bool:
    try:
        return data_digest(plain_entry(entry(source.checkpoint, place))) == data_digest(value)
    except WeightsmithError:
        return False


def _fresh_optimizer(value: Any, optimizers: Sequence[Call]) -> Call | None:
    if not isinstance(value, Mapping) or value.get("state") != {}:
        return None
    for call in optimizers:
        optimizer: torch.optim.Optimizer = call.result
        if len(optimizer.param_groups) == 1 and agrees(value, optimizer.state_dict()):
            return call
    return None
