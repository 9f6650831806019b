"""A safetensors header's metadata: which entries still hold once the tensors have changed."""

import re
from collections.abc import Collection, Mapping

# Digests and sizes of the tensors' bytes, as ModelSpec and kohya's scripts write them. Even a file with
# the same tensors has them in another order.
_ABOUT_THE_BYTES = frozenset({"modelspec.hash_sha256", "sshs_model_hash", "sshs_legacy_hash", "total_size"})
# The entries that tell a loader how the tensors are quantized, such as ComfyUI's `_quantization_metadata`.
_ABOUT_QUANTIZATION = re.compile(r"_?quant(ization)?(_\w+)?")
_DTYPE_KEYS = frozenset({"dtype", "torch_dtype", "weight_dtype", "precision"})
# The ways to write a floating type. A column is one spelling.
_SPELLINGS = {
    "float32": ("float32", "torch.float32", "fp32", "F32"),
    "float16": ("float16", "torch.float16", "fp16", "F16"),
    "bfloat16": ("bfloat16", "torch.bfloat16", "bf16", "BF16"),
    "float64": ("float64", "torch.float64", "fp64", "F64"),
    "float8_e4m3fn": ("float8_e4m3fn", "torch.float8_e4m3fn", "fp8", "F8_E4M3"),
    "float8_e5m2": ("float8_e5m2", "torch.float8_e5m2", "fp8_e5m2", "F8_E5M2"),
}


def stated_ties(metadata: Mapping[str, str], names: Collection[str]) -> dict[str, str]:
    """The tied names that the file doesn't store, each with the one of `names` that stands for it.

    safetensors' `save_model` keeps one name of a tie, and writes an entry `other name: kept name`.
    """
    return {
        key: value
        for key, value in metadata.items()
        if value in names and key not in names and _is_path(key, value)
    }


def lasting_entries(metadata: Mapping[str, str], is_dequantized: bool) -> dict[str, str]:
    """The entries that can be true of another file."""
    return {
        key: value
        for key, value in metadata.items()
        if key not in _ABOUT_THE_BYTES and not (is_dequantized and _ABOUT_QUANTIZATION.fullmatch(key))
    }


def with_stated_dtype(metadata: Mapping[str, str], dtype: str | None) -> dict[str, str]:
    """The entries after a cast to `dtype`. One that names the weights' type keeps its spelling."""
    entries = dict(metadata)
    if dtype is None:
        return entries
    for key in _DTYPE_KEYS & entries.keys():
        for spellings in _SPELLINGS.values():
            if metadata[key] in spellings:
                entries[key] = _SPELLINGS[dtype][spellings.index(metadata[key])]
    return entries


def _is_path(key: str, stored: str) -> bool:
    """Whether the key is a tensor's name, and not a setting whose value happens to be one."""
    leaf = key.rpartition(".")[2]
    return leaf in ("weight", "bias") or ("." in key and leaf == stored.rpartition(".")[2])
