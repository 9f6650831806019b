"""The files of a model's folder besides its weights. Nothing here imports the library."""

from __future__ import annotations

import json
import posixpath
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from weightsmith.errors import WeightsmithError
from weightsmith.storage.model_cards import CARD
from weightsmith.storage.side_files import is_license

if TYPE_CHECKING:
    from weightsmith.tensors.weights import Weights

T = TypeVar("T")

CONFIG = "config.json"
# Among the kind's files, an adapter's config.json and tokenizer_config.json have these names. They are in no
# artifact under them. The second shows that the tokenizer is the adapter's.
ADAPTERS_CONFIG = "adapter/config.json"
ADAPTERS_TOKENIZER = "adapter/tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TOKENIZER_FILES = (
    "tokenizer.json", TOKENIZER_CONFIG, "*vocab*.json", "vocab.txt", "merges.txt", "*.model", "*.spm",
    "*.tiktoken", "tekken.json", "bpe.codes",
)  # fmt: skip
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
VIDEO_PROCESSOR = "video_preprocessor_config.json"
# What a tokenizer's `save_pretrained` may write besides.
TOKENIZER_EXTRAS = (
    "special_tokens_map.json", "added_tokens.json", "normalizer.json", "chat_template.*",
    "additional_chat_templates",
)  # fmt: skip
# These come even from a folder that is not the model's own.
OTHER_FILES = (
    GENERATION_CONFIG, *TOKENIZER_EXTRAS, VIDEO_PROCESSOR, "audio_tokenizer_config.json",
    # sentence-transformers keeps its pooling and dense layers in numbered folders.
    "modules.json", "sentence_*_config.json", "config_sentence_transformers.json", "[0-9]_[A-Z]*/*",
    # These look like other weights, but belong to it: a speech decoder's n-grams, and further heads.
    "language_model/*", "model_head.pkl", "sparse_linear.pt", "colbert_linear.pt",
)  # fmt: skip


def has_any(names: Iterable[str], patterns: Iterable[str]) -> bool:
    """Whether any of the names matches any of the globs."""
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def is_among(name: str, patterns: Iterable[str]) -> bool:
    """Whether one of the globs matches this file, or the folder that it is in."""
    return has_any([name.partition("/")[0]], patterns)


def with_adapter_files(base: dict[str, T], adapter: dict[str, T]) -> dict[str, T]:
    """The base's files and those beside an adapter. Its tokenizer replaces all the files of the base's."""
    vocabularies = set(TOKENIZER_FILES) - {TOKENIZER_CONFIG}
    replaced: tuple[str, ...] = ()
    if has_any(adapter, vocabularies):
        replaced = (*TOKENIZER_FILES, *TOKENIZER_EXTRAS, "tokenizer.*")
    if has_any(adapter, PROCESSOR_FILES):
        replaced += PROCESSOR_FILES
    kept = {name: file for name, file in base.items() if not is_among(name, replaced)}
    found = dict(kept)
    for name, file in adapter.items():
        # The base's licence still holds.
        while name in found and found[name] != file and is_license(posixpath.basename(name)):
            name = "-adapter".join(posixpath.splitext(name))
        # peft's card says that the folder is an adapter, which a merged model is not.
        if name != CARD:
            found[name] = file
    if CONFIG in base and CONFIG in adapter:
        # The base's says how its weights are stored, so both are needed.
        found |= {CONFIG: base[CONFIG], ADAPTERS_CONFIG: adapter[CONFIG]}
    if TOKENIZER_CONFIG in adapter:
        found[ADAPTERS_TOKENIZER] = adapter[TOKENIZER_CONFIG]
    return found


def read_config(file: Path, name: str = CONFIG) -> dict[str, Any]:
    """The object in a JSON file. `name` is what messages call the file."""
    try:
        config = json.loads(file.read_bytes())
    except ValueError as error:
        raise WeightsmithError(f"the model's {name} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise WeightsmithError(f"the model's {name} must hold an object")
    return config


def config_bytes(config: dict[str, Any] | list[Any]) -> bytes:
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
