"""The first recipe for a checkpoint, fitted to it so that it builds without changes."""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.find import candidates
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.checkpoints.search.pitfalls import averaged_model_prefix, mask_place, possible_folds
from weightsmith.errors import WeightsmithError
from weightsmith.recipes.catalog import RESERVED, plain_name
from weightsmith.scaffold.fitting import facts_of
from weightsmith.scaffold.model import model_hint, model_lines
from weightsmith.scaffold.project_files import RECIPE_MODELINE
from weightsmith.scaffold.yaml_text import quoted as quoted
from weightsmith.schema.source import Mask, Source, is_url
from weightsmith.storage.urls import public_url
from weightsmith.tensors.batches import map_tensors
from weightsmith.tensors.digests import tensor_digests
from weightsmith.tensors.elements import values
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.text import escape_controls
from weightsmith.transforms.source import LoadedSource, load_source

# The smallest magnitude that rounds to infinity in float16.
_FLOAT16_OVERFLOW = 65520
_CHECKPOINT_SUFFIX = re.compile(r"(\.safetensors|\.bin)?\.index\.json$|(\.pth)?\.[A-Za-z]+$")


class _WeightSet(NamedTuple):
    """One set of weights in a checkpoint, such as its EMA: the `source` key for it, and what that loads."""

    source: Source
    loaded: LoadedSource


def recipe_name(path: str, taken: Collection[str]) -> str:
    """A valid name for a checkpoint's recipe, from its file's name. It is numbered if that is `taken`."""
    if is_url(path):
        path = public_url(path)
    file = path.partition("?")[0].rstrip("/").rpartition("/")[2]
    stem = plain_name(_CHECKPOINT_SUFFIX.sub("", file)) or "model"
    if stem in RESERVED:
        stem += "_model"
    folded = {other.casefold() for other in taken}
    name = stem
    number = 2
    while name.casefold() in folded:
        name = f"{stem}_{number}"
        number += 1
    return name


def fit_recipe(
    name: str, path: str, local: Path, sha256: str | None, root: Path, member: str | None = None
) -> str:
    """The text of a recipe. `path` is how it names the checkpoint, and `local` is its local copy."""
    weight_sets = _weight_sets(Source(path, member=member), local)
    all_weights = [weight_set.loaded.weights for weight_set in weight_sets]
    folds = possible_folds(all_weights[0])
    presets = _presets(all_weights, folds)

    lines = opening_lines(name, presets)
    if len(weight_sets) > 1:
        lines += _foreach_lines(weight_sets)
    lines += _finding_lines(weight_sets)
    lines += ["source:", f"  path: {quoted(path)}"]
    if sha256:
        lines.append(f"  sha256: {quoted(sha256)}")
    if member:
        lines.append(f"  member: {quoted(member)}")
    lines += _weights_lines(weight_sets)
    lines += _strip_prefix_lines(weight_sets)
    if weight_sets[0].source.fold:
        lines.append("  fold: [scales]   # the quantized weights become the values that they stand for")
    elif folds:
        lines.append(
            f"  # fold: [{', '.join(folds)}]   # makes plain weights of those that are stored in parts"
        )
    lines += _mask_lines(weight_sets)
    if "half" in presets and any(map(overflows_float16, all_weights)):
        lines += [
            "",
            "artifacts:",
            "  half:",
            "    on_overflow: keep   # some values are too large for float16",
        ]
    source, loaded = weight_sets[0]
    are_stored_weights = len(weight_sets) == 1 and not (source.fold or source.strip_prefix)
    return plain_recipe_text(lines, model_lines(loaded, root, may_be_live=are_stored_weights))


def overflows_float16(weights: Weights) -> bool:
    """Whether any finite value would become infinite in float16. This may read all the weights."""
    return any(map_tensors(_tensor_overflows, list(weights.names_by_tensor())))


def _tensor_overflows(tensor: Tensor) -> bool:
    if not tensor.dtype.is_floating:
        return False
    magnitudes = (np.abs(values(chunk, tensor.dtype)) for chunk in tensor.chunks())
    # An infinity, as in a mask, stays one in float16.
    return any(np.isfinite(chunk[chunk >= np.float32(_FLOAT16_OVERFLOW)]).any() for chunk in magnitudes)


def _weight_sets(source: Source, local: Path) -> list[_WeightSet]:
    checkpoint = open_checkpoint(local, source.member)
    places = [group.place or "/" for group in candidates(checkpoint) if group.role in ("weights", "ema")]
    if len(places) > 1:
        return [_fit_source(replace(source, weights=place), checkpoint, local) for place in places]
    return [_fit_source(source, checkpoint, local)]


def _fit_source(source: Source, checkpoint: Checkpoint, local: Path) -> _WeightSet:
    """Add to `source` the keys that it takes to get the model's own state dict."""
    if "torch._utils._rebuild_qtensor" in checkpoint.classes:
        source = replace(source, fold=("scales",))
    loaded = load_source(source, lambda _: local)
    if prefix := averaged_model_prefix(loaded.weights):
        source = replace(source, strip_prefix=prefix)
        loaded = load_source(source, lambda _: local)
    if key := mask_place(checkpoint, loaded.place, loaded.weights):
        # Tensors that only look like masks get a comment instead. Streaming a mask checks its values.
        with contextlib.suppress(WeightsmithError):
            masked_source = replace(source, mask=Mask(key=key))
            masked = load_source(masked_source, lambda _: local)
            tensor_digests(masked.weights)
            return _WeightSet(masked_source, masked)
    return _WeightSet(source, loaded)


def _presets(all_weights: list[Weights], folds: Collection[str]) -> list[str]:
    """The built-in artifacts that suit these weights."""
    dtypes = {tensor.dtype for weights in all_weights for tensor in weights.values()}
    presets = ["stripped"]
    has_wide_type = any(dtype.is_floating and dtype.itemsize > 2 for dtype in dtypes)
    # A bfloat16 model may keep a few tensors, such as its norms, in float32.
    is_bfloat16 = any(facts_of(weights).dtype == "bfloat16" for weights in all_weights)
    # Scaled float8 weights would grow, and mean nothing to a loader without their scales.
    if has_wide_type and not is_bfloat16 and "scales" not in folds:
        presets.append("half")
    if all(dtype.safetensors for dtype in dtypes) and not any(weights.extras for weights in all_weights):
        presets.append("safetensors")
    return presets


def opening_lines(name: str, presets: list[str]) -> list[str]:
    return [f"# doit {name}", "defaults:", f"  - artifacts: [{', '.join(presets)}]", "  - _self_", ""]


def plain_recipe_text(lines: list[str], model: list[str] | None = None) -> str:
    """A recipe without a kind. It ends with the lines about its `model`, or else with a hint."""
    return RECIPE_MODELINE + "\n".join([*lines, "", *(model or model_hint())]) + "\n"


def _foreach_lines(weight_sets: list[_WeightSet]) -> list[str]:
    choices = []
    for source, _ in weight_sets:
        choice = quoted(source.weights or "/")
        if _any_strips_prefix(weight_sets):
            prefix = quoted(source.strip_prefix) if source.strip_prefix else "null"
            choice = f"{{name: {choice}, prefix: {prefix}}}"
        choices.append(choice)
    return [
        "# The checkpoint holds several sets of weights, and none is a safe default, so each is built.",
        "# To ship one, remove foreach and name it under source.weights.",
        "foreach:",
        f"  weights: [{', '.join(choices)}]",
        "",
    ]


def _finding_lines(weight_sets: list[_WeightSet]) -> list[str]:
    """What a build would report about the source, as comments."""
    messages: list[str] = []
    for _, loaded in weight_sets:
        messages += [finding.message for finding in (*loaded.loader_findings(), *loaded.findings())]
    return [f"# {escape_controls(message)}" for message in dict.fromkeys(messages)]


def _weights_lines(weight_sets: list[_WeightSet]) -> list[str]:
    if len(weight_sets) > 1:
        if _any_strips_prefix(weight_sets):
            return ["  weights: ${each.weights.name}"]
        return ["  weights: ${each.weights}"]
    if place := weight_sets[0].loaded.place:
        return [f"  weights: {quoted(place)}"]
    return []


def _strip_prefix_lines(weight_sets: list[_WeightSet]) -> list[str]:
    source, loaded = weight_sets[0]
    reason = "# torch's AveragedModel adds this, and a counter"
    if len(weight_sets) > 1 and _any_strips_prefix(weight_sets):
        return [f"  strip_prefix: ${{each.weights.prefix}}   {reason}"]
    if source.strip_prefix:
        return [f"  strip_prefix: {quoted(source.strip_prefix)}   {reason}"]
    if prefix := _shared_prefix(loaded.weights):
        return [f"  # strip_prefix: {quoted(prefix)}   # every name starts with this"]
    return []


def _mask_lines(weight_sets: list[_WeightSet]) -> list[str]:
    keys = [source.mask.key for source, _ in weight_sets if source.mask and source.mask.key]
    if not keys:
        return []
    line = f"mask: {{key: {quoted(keys[0])}}}   # the checkpoint's pruning masks"
    if keys.count(keys[0]) == len(weight_sets):
        return [f"  {line}"]
    # Masks that fit only some of the sets of weights are for the user to place.
    return [f"  # {line}"]


def _any_strips_prefix(weight_sets: list[_WeightSet]) -> bool:
    return any(source.strip_prefix for source, _ in weight_sets)


def _shared_prefix(weights: Weights) -> str | None:
    """The module that holds every layer, such as `model.`, if there is one."""
    top_modules = {name.partition(".")[0] for name in weights}
    if len(top_modules) == 1 and all(name.count(".") > 1 for name in weights):
        return f"{top_modules.pop()}."
    return None
