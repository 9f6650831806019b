"""A first recipe for a checkpoint, which builds as it stands."""

import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from weightsmith.checkpoints.find import candidates, notes_on
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.recipes.interpolation import literal
from weightsmith.recipes.names import RESERVED, plain_name
from weightsmith.recipes.scaffold import RECIPE_MODELINE
from weightsmith.schema.scalars import plain_scalar
from weightsmith.schema.source import Source
from weightsmith.storage.urls import public_url
from weightsmith.tensors.parallel import parallel_map
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.values import values
from weightsmith.tensors.weights import Weights
from weightsmith.text import escape_controls
from weightsmith.transforms.source import load_source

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
    sources = [load_source(Source(path, weights=place), lambda _: local) for place in places]
    tensors = [tensor for source in sources for tensor in source.weights.names_by_tensor()]
    wide = [tensor for tensor in tensors if tensor.dtype.is_floating and tensor.dtype.itemsize > 2]
    presets = ["stripped", *(["half"] if wide else [])]
    if all(tensor.dtype.safetensors for tensor in tensors) and not any(s.weights.extras for s in sources):
        presets.append("safetensors")

    lines = [f"# doit {name}", "defaults:", f"  - artifacts: [{', '.join(presets)}]", "  - _self_", ""]
    if len(places) > 1:
        lines += [
            "# The checkpoint holds several sets of weights, and none is a safe default, so each is built.",
            "# To ship one, remove foreach and name it under source.weights.",
            "foreach:",
            f"  weights: [{', '.join(_quoted(place) for place in found)}]",
            "",
        ]
    lines += [
        f"# {escape_controls(note)}" for source in sources for note in notes_on(checkpoint, source.place)
    ]
    lines += ["source:", f"  path: {_quoted(path)}", *([f"  sha256: {_quoted(sha256)}"] if sha256 else [])]
    if len(places) > 1:
        lines.append("  weights: ${each.weights}")
    elif sources[0].place:
        lines.append(f"  weights: {_quoted(sources[0].place)}")
    if prefix := _shared_prefix(sources[0].weights):
        lines.append(f"  # strip_prefix: {_quoted(prefix)}   # every name starts with this")
    if wide and any(parallel_map(_overflows, tensors)):
        lines += [
            "",
            "artifacts:",
            "  half:",
            "    on_overflow: keep   # some values are too large for float16",
        ]
    return RECIPE_MODELINE + "\n".join(lines) + "\n" + _MODEL_HINT


def _quoted(text: str) -> str:
    if re.fullmatch(r"[\w/][\w./@=-]*", text) and plain_scalar(text) == text:
        return text
    # Names come from the checkpoint, and YAML knows more line breaks than JSON does: one would add keys.
    return escape_controls(json.dumps(literal(text), ensure_ascii=False))


def _shared_prefix(weights: Weights) -> str | None:
    leading = {name.partition(".")[0] for name in weights}
    return f"{leading.pop()}." if len(leading) == 1 and all(name.count(".") > 1 for name in weights) else None


def _overflows(tensor: Tensor) -> bool:
    if not tensor.dtype.is_floating:
        return False
    magnitudes = (
        np.abs(values(chunk, tensor.dtype).astype(np.float32, copy=False)) for chunk in tensor.chunks()
    )
    with np.errstate(over="ignore"):
        return any((chunk >= _FLOAT16_OVERFLOW).any() for chunk in magnitudes)
