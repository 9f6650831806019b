"""The files of a model's folder besides its weights. Nothing here imports the library."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightsmith.errors import WeightsmithError

if TYPE_CHECKING:
    from weightsmith.tensors.weights import Weights

CONFIG = "config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TOKENIZER_FILES = (
    "tokenizer.json", TOKENIZER_CONFIG, "*vocab*.json", "vocab.txt", "merges.txt", "*.model", "*.spm",
    "*.tiktoken", "tekken.json", "bpe.codes",
)  # fmt: skip
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
OTHER_FILES = (
    "generation_config.json", "special_tokens_map.json", "added_tokens.json", "normalizer.json",
    "chat_template.*", "additional_chat_templates",
    # sentence-transformers keeps its pooling and dense layers in numbered folders.
    "modules.json", "sentence_*_config.json", "config_sentence_transformers.json", "[0-9]_[A-Z]*/*",
)  # fmt: skip


def has_any(names: Iterable[str], patterns: Iterable[str]) -> bool:
    """Whether any of the names matches any of the globs."""
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def read_config(file: Path, name: str = CONFIG) -> dict[str, Any]:
    """The object in a JSON file. `name` is what messages call the file."""
    try:
        config = json.loads(file.read_bytes())
    except ValueError as error:
        raise WeightsmithError(f"the model's {name} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise WeightsmithError(f"the model's {name} must hold an object")
    return config


def config_bytes(config: dict[str, Any]) -> bytes:
    """The contents of a JSON file for this configuration."""
    return json.dumps(config, indent=2).encode() + b"\n"


def main_dtype(weights: Weights) -> str | None:
    """The floating type that most of the values have."""
    sizes: Counter[str] = Counter()
    for tensor in weights.values():
        if tensor.dtype.is_floating and tensor.dtype.itemsize > 1:
            sizes[tensor.dtype.name] += tensor.size
    return max(sizes, key=sizes.__getitem__, default=None)


def with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """The configuration with this dtype, since the loader casts the weights to what it says."""
    return _replace_dtypes(config, dtype) | {"dtype": dtype}


def _replace_dtypes(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Replace each dtype that is there. Each part of a model may have its own."""
    replaced = dict(config)
    for key, value in config.items():
        # Before transformers 4.56 the key was torch_dtype.
        if key in ("dtype", "torch_dtype"):
            replaced[key] = dtype
        elif _is_sub_config(key, value):
            replaced[key] = _replace_dtypes(value, dtype)
    return replaced


def _is_sub_config(key: str, value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return "model_type" in value or (key.endswith("_config") and key != "quantization_config")
