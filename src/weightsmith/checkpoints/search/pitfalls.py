"""What is odd about a state dict itself, and easily missed."""

import re
from collections.abc import Mapping
from itertools import islice
from typing import Any

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.search.quantized import scaled_weights
from weightsmith.checkpoints.search.roles import is_ema, may_be_ema, role_of
from weightsmith.checkpoints.tree import BRANCHES, children
from weightsmith.errors import listing
from weightsmith.tensors.tensor import Tensor
from weightsmith.units import counted

_NORMS = {
    "weight_norm": re.compile(r"(^|\.)(weight_g|parametrizations\.\w+\.original0)$"),
    "spectral_norm": re.compile(r"(^|\.)(weight_u|parametrizations\.\w+\.0\._u)$"),
}
# With this many plain values for each tensor, a file is not mainly about its tensors.
_VALUES_PER_TENSOR = 8


def oddity_notes(weights: Mapping[str, Tensor]) -> list[str]:
    """For the weights as they would be shipped, so that a recipe that deals with one silences its note."""
    notes = []
    is_empty = (name for name, tensor in weights.items() if tensor.shape == (0,))
    if empty := [name for name in is_empty if name.endswith(("weight", "bias"))]:
        notes.append(
            f"The weights have {counted(len(empty), 'empty tensor')}: {listing(empty, 3)}. DeepSpeed ZeRO-3 "
            "leaves such placeholders for what it didn't gather. Drop them if the model doesn't need them, "
            "or save it again."
        )
    if (prefix := averaged_model_prefix(weights)) is not None:
        notes.append(
            f"This is the state of torch's AveragedModel (EMA or SWA): its names start with {prefix!r}, "
            "beside the counter n_averaged. To get what the model itself loads, "
            f"set source.strip_prefix to {prefix!r}."
        )
    if copies := _ema_copy(weights):
        raw, ema = copies
        keep_raw = f"{raw!r} for the raw ones" if raw else f"drop '{ema}*' for the raw ones"
        notes.append(
            "The state dict holds the model twice, raw and averaged (EMA). "
            f"Set source.strip_prefix to {ema!r} for the EMA weights, or {keep_raw}."
        )
    return notes


def possible_folds(weights: Mapping[str, Tensor]) -> list[str]:
    """The values of `source.fold` that would change these weights."""
    norms = [kind for kind, pattern in _NORMS.items() if any(map(pattern.search, weights))]
    return norms + (["scales"] if scaled_weights(weights) else [])


def option_notes(weights: Mapping[str, Tensor]) -> list[str]:
    """What could be done with the weights, for someone who is about to write a recipe."""
    notes = []
    if folds := possible_folds(weights):
        notes.append(f"Some weights are stored in parts. source.fold: [{', '.join(folds)}] makes them plain.")
    if any(re.search(r"\.lora_(embedding_)?A\b", name) for name in weights):
        notes.append(
            "This has the tensors of a LoRA adapter. source.lora merges a PEFT adapter into its base."
        )
    return notes


def averaged_model_prefix(weights: Mapping[str, Tensor]) -> str | None:
    counters = [name for name in weights if name == "n_averaged" or name.endswith(".n_averaged")]
    if len(counters) != 1:
        return None
    prefix, others = counters[0].removesuffix("n_averaged") + "module.", weights.keys() - counters
    return prefix if others and all(name.startswith(prefix) for name in others) else None


def stray_tensor_notes(checkpoint: Checkpoint, weights: Mapping[str, Tensor]) -> list[str]:
    if len(weights) > 16 or any("." in name or name.endswith(("weight", "bias")) for name in weights):
        return []
    enough = _VALUES_PER_TENSOR * len(weights)
    size = sum(tensor.nbytes for tensor in weights.values())
    if size > 1 << 16 or _count_plain_values(checkpoint.tree, enough) < enough:
        return []
    return [
        f"The file is mostly configuration, with {counted(len(weights), 'stray tensor')}: "
        f"{listing(weights, 3)}. These are probably not a model's weights, which may be in another file."
    ]


def _count_plain_values(tree: Any, enough: int) -> int:
    count, todo, seen = 0, [tree], set[int]()
    while todo and count < enough:
        node = todo.pop()
        if not isinstance(node, (Tensor, *BRANCHES)):
            count += 1
        elif id(node) not in seen:
            seen.add(id(node))
            todo += (value for key, value in children(node).items() if role_of(key, value) != "optimizer")
    return count


def _ema_copy(weights: Mapping[str, Tensor]) -> tuple[str, str] | None:
    """The prefixes of the raw weights and of their average, where one dict has both."""
    prefixes: dict[str, None] = {}
    for name in filter(may_be_ema, weights):
        segments = name.split(".")[:-1]
        if ends := [at + 1 for at, each in enumerate(segments[:3]) if is_ema(each)]:
            end = ends[-1] + (segments[ends[-1] : ends[-1] + 1] in (["module"], ["model"]))
            prefixes[".".join(segments[:end]) + "."] = None
    for ema in islice(sorted(prefixes, key=len, reverse=True), 8):
        inner = {name.removeprefix(ema): each.shape for name, each in weights.items() if name.startswith(ema)}
        # An average has counters of its own, which are scalars.
        wanted = {name: shape for name, shape in inner.items() if shape}
        first = next(iter(wanted), None)
        for name in weights if first else ():
            raw = name.removesuffix(first or "")
            if f".{name}".endswith(f".{first}") and not raw.startswith(ema):
                twins = (weights.get(raw + each) for each in wanted)
                if [twin and twin.shape for twin in twins] == list(wanted.values()):
                    return raw, ema
    return None
