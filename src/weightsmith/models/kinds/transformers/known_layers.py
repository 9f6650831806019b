"""Which stored matrices `quantize` takes. For the commonest architectures that needs no library.

Importing torch and transformers takes more memory than writing does, and longer than a small model.
linear_layers.py asks them about every other architecture, and a test holds this table to its answers.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import msgspec

Shape = tuple[int, ...]

# The classes whose only matrices are the projections below, the embeddings and the head.
KNOWN_CLASSES = (
    "Gemma2ForCausalLM", "Gemma3ForCausalLM", "GemmaForCausalLM", "LlamaForCausalLM", "MistralForCausalLM",
    "Phi3ForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM",
)  # fmt: skip
_PROJECTION = re.compile(
    r"model\.layers\.\d+\.(self_attn\.(q|k|v|qkv|o)|mlp\.(gate|up|gate_up|down))_proj\.weight"
)
_EMBEDDINGS = "model.embed_tokens.weight"
_HEAD = "lm_head"


class LinearLayers(msgspec.Struct, frozen=True):
    """A model's matrices, as a loader of quantized folders sees them."""

    # The stored weights that can be quantized, each with its module's name in memory.
    weights: dict[str, str]
    # The modules that stay as they are, although a loader may take them for Linear layers.
    ignored: list[str]
    # Those of `weights` that the loader stacks in memory. It needs them all quantized.
    experts: list[str] = []


def known_layers(config: Mapping[str, Any], stored: Mapping[str, Shape]) -> LinearLayers | None:
    """The layers of a known class that is stored under its usual names. None for any other model."""
    if config.get("architectures") not in [[name] for name in KNOWN_CLASSES] or "auto_map" in config:
        return None
    matrices = [name for name, shape in stored.items() if len(shape) > 1]
    projections = [name for name in matrices if _PROJECTION.fullmatch(name)]
    if set(matrices) - {*projections, _EMBEDDINGS, f"{_HEAD}.weight"}:
        return None
    return LinearLayers({name: name.removesuffix(".weight") for name in projections}, [_HEAD])
