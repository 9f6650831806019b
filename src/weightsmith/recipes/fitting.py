"""A first recipe for a checkpoint, which builds as it stands."""

import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from weightsmith.checkpoints.find import candidates
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.checkpoints.search.pitfalls import possible_folds
from weightsmith.recipes.interpolation import literal
from weightsmith.recipes.names import RESERVED, plain_name
from weightsmith.recipes.scaffold import RECIPE_MODELINE
from weightsmith.recipes.source_fitting import base_of_adapter, fit_source
from weightsmith.schema.scalars import plain_scalar
from weightsmith.schema.source import Source
from weightsmith.storage.urls import public_url
from weightsmith.tensors.batches import map_tensors
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.values import values
from weightsmith.tensors.weights import Weights
from weightsmith.text import escape_controls

_FLOAT16_OVERFLOW = 65520
_MODEL_HINT = """
# With the model and its inputs, each artifact's outputs are checked too, and graphs can be exported:
# model: {_target_: models.Net}
# inputs:
#   image: {shape: [batch, 3, 224, 224]}
"""


def recipe_name(path: str, taken: Collection[str]) -> str:
    file = (public_url(path) if "://" in path else path).partition("?")[0].rstrip("/").rpartition("/")[2]
    name = (
        plain_name(re.sub(r"(\.safetensors|\.bin)?\.index\.json$|(\.pth)?\.[A-Za-z]+$", "", file)) or "model"
    )
    name = f"{name}_model" if name in RESERVED else name
    folded = {other.casefold() for other in taken}
    numbered = (f"{name}_{number}" for number in range(2, len(taken) + 3))
    return next(choice for choice in (name, *numbered) if choice.casefold() not in folded)


def fit_recipe(name: str, path: str, local: Path, sha256: str | None) -> str:
    """The text of a recipe. `path` is how it names the checkpoint, and `local` is where that is now."""
    checkpoint = open_checkpoint(local)
    found = [each.place or "/" for each in candidates(checkpoint) if each.role in ("weights", "ema")]
    places: Sequence[str | None] = found if len(found) > 1 else [None]
    specs, sources = zip(
        *(fit_source(Source(path, weights=place), checkpoint, local) for place in places), strict=True
    )
    tensors = [tensor for source in sources for tensor in source.weights.names_by_tensor()]
    wide = [tensor for tensor in tensors if tensor.dtype.is_floating and tensor.dtype.itemsize > 2]
    folds = possible_folds(sources[0].weights)
    # Scaled float8 weights would grow, and mean nothing to a loader without their scales.
    wide = [] if "scales" in folds else wide
    presets = ["stripped", *(["half"] if wide else [])]
    if all(tensor.dtype.safetensors for tensor in tensors) and not any(s.weights.extras for s in sources):
        presets.append("safetensors")

    lines = [f"# doit {name}", "defaults:", f"  - artifacts: [{', '.join(presets)}]", "  - _self_", ""]
    has_prefix = any(spec.strip_prefix for spec in specs)
    prefixes = [quoted(spec.strip_prefix) if spec.strip_prefix else "null" for spec in specs]
    if len(places) > 1:
        choices = [quoted(place) for place in found]
        if has_prefix:
            choices = [
                f"{{name: {each}, prefix: {prefix}}}" for each, prefix in zip(choices, prefixes, strict=True)
            ]
        lines += [
            "# The checkpoint holds several sets of weights, and none is a safe default, so each is built.",
            "# To ship one, remove foreach and name it under source.weights.",
            "foreach:",
            f"  weights: [{', '.join(choices)}]",
            "",
        ]
    notes = dict.fromkeys(note for source in sources for note in source.notes())
    lines += [f"# {escape_controls(note)}" for note in notes]
    lines += ["source:", f"  path: {quoted(path)}", *([f"  sha256: {quoted(sha256)}"] if sha256 else [])]
    if len(places) > 1:
        lines.append("  weights: ${each.weights.name}" if has_prefix else "  weights: ${each.weights}")
    elif sources[0].place:
        lines.append(f"  weights: {quoted(sources[0].place)}")
    if has_prefix:
        value = "${each.weights.prefix}" if len(places) > 1 else prefixes[0]
        lines.append(f"  strip_prefix: {value}   # torch's AveragedModel adds this, and a counter")
    elif prefix := _shared_prefix(sources[0].weights):
        lines.append(f"  # strip_prefix: {quoted(prefix)}   # every name starts with this")
    if specs[0].fold:
        lines.append("  fold: [scales]   # the quantized weights become the values that they stand for")
    elif folds:
        lines.append(
            f"  # fold: [{', '.join(folds)}]   # makes plain weights of those that are stored in parts"
        )
    if masks := [spec.mask.key for spec in specs if spec.mask and spec.mask.key]:
        # Masks that fit only some of the sets of weights are for the user to place.
        start = "  " if masks == masks[:1] * len(specs) else "  # "
        lines.append(f"{start}mask: {{key: {quoted(masks[0])}}}   # the checkpoint's pruning masks")
    if wide and any(overflows_float16(source.weights) for source in sources):
        lines += [
            "",
            "artifacts:",
            "  half:",
            "    on_overflow: keep   # some values are too large for float16",
        ]
    return RECIPE_MODELINE + "\n".join(lines) + "\n" + _MODEL_HINT


def fit_adapter_recipe(name: str, path: str, local: Path, root: Path) -> str:
    """The text of a recipe that merges an adapter into the base model that it names."""
    base, called = base_of_adapter(local, public_url(path), root)
    unknown = "???   # the base model's path or URL" + (
        f"; the adapter calls it {quoted(called)}" if called else ""
    )
    lines = [f"# doit {name}", "defaults:", "  - artifacts: [safetensors]", "  - _self_", "", "source:"]
    lines += [f"  path: {quoted(base) if base else unknown}", f"  lora: {quoted(path)}"]
    return RECIPE_MODELINE + "\n".join(lines) + "\n" + _MODEL_HINT


def quoted(text: str) -> str:
    if re.fullmatch(r"[\w/][\w./@=-]*", text) and plain_scalar(text) == text:
        return text
    # Names come from the checkpoint, and YAML knows more line breaks than JSON does: one would add keys.
    return escape_controls(json.dumps(literal(text), ensure_ascii=False))


def _shared_prefix(weights: Weights) -> str | None:
    leading = {name.partition(".")[0] for name in weights}
    return f"{leading.pop()}." if len(leading) == 1 and all(name.count(".") > 1 for name in weights) else None


def overflows_float16(weights: Weights) -> bool:
    return any(map_tensors(_overflows, list(weights.names_by_tensor())))


def _overflows(tensor: Tensor) -> bool:
    if not tensor.dtype.is_floating:
        return False
    magnitudes = (np.abs(values(chunk, tensor.dtype)) for chunk in tensor.chunks())
    # An infinity, as in a mask, stays one in float16.
    return any(np.isfinite(chunk[chunk >= np.float32(_FLOAT16_OVERFLOW)]).any() for chunk in magnitudes)
