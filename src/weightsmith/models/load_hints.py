"""What to change when a checkpoint's names are not the model's, told from the names alone."""

import re
from collections import Counter
from collections.abc import Collection, Iterator

WRONG_ENTRY = (
    "Is this the right file, and the right entry of it? `weightsmith inspect` lists a checkpoint's entries, "
    "and source.weights chooses one."
)

# For torch's old and new API of a norm, the tensors that replace a parameter `{}`. The first tells the API.
_Spellings = dict[str, tuple[str, ...]]
_NORMS: dict[str, _Spellings] = {
    "weight_norm": {
        "old": ("{}_g", "{}_v"),
        "new": ("parametrizations.{}.original0", "parametrizations.{}.original1"),
    },
    "spectral_norm": {
        "old": ("{}_u", "{}_v", "{}_orig"),
        "new": ("parametrizations.{}.0._u", "parametrizations.{}.0._v", "parametrizations.{}.original"),
    },
}


def load_hints(
    missing: list[str], unexpected: list[str], in_checkpoint: Collection[str], in_model: Collection[str]
) -> list[str]:
    """Sentences that say what to change, the likeliest first.

    `in_checkpoint` and `in_model` are all the tensors' names on each side.
    """
    hints = list(_prefix_hints(missing, unexpected))
    for norm in _NORMS:
        hints += _norm_hints(norm, missing, in_checkpoint, in_model)
    hints += _mask_hints(missing, unexpected, in_checkpoint)
    if hints:
        return hints
    matched = set(in_checkpoint) - set(unexpected)
    if 2 * len(matched) < min(len(in_checkpoint), len(in_model)):
        return [
            f"Few of the names agree, or none. {WRONG_ENTRY} "
            "If only the names differ, map them with source.rename."
        ]
    hint = (
        "Check the model's arguments, or name the exceptions in load.allow_missing and load.allow_unexpected."
    )
    if missing:
        hint += " A missing tensor keeps the value that the constructor gave it."
    return [hint]


def _prefix_hints(missing: list[str], unexpected: list[str]) -> Iterator[str]:
    if prefix := _prefix_between(unexpected, set(missing)):
        yield f"The checkpoint's names have the prefix '{prefix}': set source.strip_prefix: {prefix}"
    elif prefix := _prefix_between(missing, set(unexpected)):
        rule = f"{{pattern: '^', to: '{prefix}'}}"
        yield f"The model's names have the prefix '{prefix}': set source.rename: [{rule}]"


def _prefix_between(longer: list[str], shorter: set[str]) -> str | None:
    """The prefix that turns the most of `shorter` into names of `longer`, if it does so for enough."""
    prefixes: Counter[str] = Counter()
    for name in longer:
        for dot in re.finditer(r"\.", name):
            if name[dot.end() :] in shorter:
                prefixes[name[: dot.end()]] += 1
    if not prefixes:
        return None
    prefix, count = prefixes.most_common(1)[0]
    # A third must match, since under weight norm only one of a layer's three tensors keeps its name.
    if 3 * count < len(shorter):
        return None
    return prefix


def _norm_hints(
    norm: str, missing: list[str], in_checkpoint: Collection[str], in_model: Collection[str]
) -> Iterator[str]:
    """For weight norm or spectral norm that only one side has, or that each has through another API."""
    spellings = _NORMS[norm]
    saved = _normed_parameters(in_checkpoint, spellings)
    built = _normed_parameters(in_model, spellings)
    label = norm.replace("_", " ")
    if any(name in missing for name in saved.keys() - built.keys()):
        yield f"The checkpoint has {label}, and the model has none: set source.fold: [{norm}]"
    if any(name in in_checkpoint for name in built.keys() - saved.keys()):
        yield (
            f"The model has {label}, and these weights have it folded in. "
            f"To take it out of the model too, set source.fold: [{norm}]"
        )
    differing = [name for name in saved if name in built and built[name] != saved[name]]
    if not differing:
        return
    saved_spelling = spellings[saved[differing[0]]]
    built_spelling = spellings[built[differing[0]]]
    if set(missing).isdisjoint(_tensor_names(differing[0], built_spelling)):
        return
    # Both norms have a `_v`, so where a checkpoint mixes them the rules must name their layers.
    v_count = sum(name.endswith("_v") for name in in_checkpoint)
    in_any_layer = len(differing) == len(saved) and v_count <= len(differing)
    rules = _rename_rules(differing, saved_spelling, built_spelling, in_any_layer)
    yield (
        f"torch has two spellings of {label}, and the checkpoint and the model differ in theirs: "
        f"set source.rename: [{', '.join(rules)}]"
    )


def _rename_rules(
    parameters: list[str], spelling: tuple[str, ...], new_spelling: tuple[str, ...], in_any_layer: bool
) -> list[str]:
    """Rules for `source.rename` that give these parameters' tensors the other spelling."""
    if in_any_layer:
        layer_pattern = r"(^|\.)"
    else:
        layers = dict.fromkeys(re.escape(name[: name.rfind(".") + 1]) for name in parameters)
        layer_pattern = f"^({'|'.join(layers)})"
    leaves = dict.fromkeys(name.rpartition(".")[2] for name in parameters)
    leaf_pattern = f"({'|'.join(leaves)})"
    rules = []
    for old, new in zip(spelling, new_spelling, strict=True):
        pattern = layer_pattern + old.replace(".", r"\.").format(leaf_pattern) + "$"
        replacement = r"\1" + new.format(r"\2")
        rules.append(f"{{pattern: '{pattern}', to: '{replacement}'}}")
    return rules


def _tensor_names(parameter: str, spelling: tuple[str, ...]) -> list[str]:
    """The names of the tensors that replace a parameter under a norm."""
    layer, dot, leaf = parameter.rpartition(".")
    return [layer + dot + template.format(leaf) for template in spelling]


def _normed_parameters(names: Collection[str], spellings: _Spellings) -> dict[str, str]:
    """The parameters that `names` stand for under one norm, each with its API: "old" or "new"."""
    parameters = {}
    for api, spelling in spellings.items():
        pattern = re.compile(r"(.*\.|)" + spelling[0].replace(".", r"\.").format(r"(\w+)"))
        for name in names:
            match = pattern.fullmatch(name)
            if match is None:
                continue
            parameter = match[1] + match[2]
            if all(part in names for part in _tensor_names(parameter, spelling)):
                parameters[parameter] = api
    return parameters


def _mask_hints(missing: list[str], unexpected: list[str], in_checkpoint: Collection[str]) -> Iterator[str]:
    masked = [name.removesuffix("_mask") for name in missing if name.endswith("_mask")]
    if pruned := [name for name in masked if f"{name}_orig" in missing and name in in_checkpoint]:
        yield (
            f"The model prunes {pruned[0]} with torch.nn.utils.prune, but a checkpoint's _orig and _mask "
            "tensors are multiplied into one when it is read. Make the model without pruning."
        )
    elif mask := _mask_beside_a_weight(missing, in_checkpoint):
        yield (
            f"The model's layers have the mask {mask}, and these weights don't. source.mask.soft multiplies "
            "the masks into the weights and removes them: make the model from plain layers, or take "
            "source.mask out."
        )
    elif mask := _mask_beside_a_weight(unexpected, in_checkpoint):
        yield (
            f"The checkpoint's layers have the mask {mask}, and the model's don't. If it is a soft mask, "
            f"apply it with source.mask: {{soft: {mask}, initial_value: AS_IN_TRAINING}}"
        )


def _mask_beside_a_weight(names: list[str], in_checkpoint: Collection[str]) -> str | None:
    """The last part of the first name that looks like a mask, in a layer that has a weight."""
    for name in names:
        layer, dot, leaf = name.rpartition(".")
        if "mask" in leaf and f"{layer}{dot}weight" in in_checkpoint:
            return leaf
    return None
