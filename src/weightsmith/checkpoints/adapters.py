"""An adapter's files: the configuration and tensors that peft saves, or a diffusion model's LoRA file."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from weightsmith.checkpoints.folders import (
    ADAPTER_WEIGHTS,
    CHECKPOINT_SUFFIXES,
    inner_checkpoints_hint,
    is_training_state,
)
from weightsmith.checkpoints.limits import read_json
from weightsmith.errors import WeightsmithError, listing

ADAPTER_CONFIG = "adapter_config.json"
# What diffusers' save_lora_weights writes, the preferred first.
_LORA_FILES = ("pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin")


def adapter_names(names: Collection[str]) -> list[str]:
    """A PEFT adapter's configuration and weights among a folder's file names. Empty unless it has both."""
    if ADAPTER_CONFIG in names:
        for weights in ADAPTER_WEIGHTS:
            if weights in names:
                return [ADAPTER_CONFIG, weights]
    return []


def is_adapter_folder(path: Path) -> bool:
    """Whether peft has saved an adapter in this folder."""
    return path.is_dir() and bool(adapter_names(os.listdir(path)))


def chosen_names(folder: Path, names: Collection[str]) -> list[str]:
    """The adapter among a folder's file names: peft's two files, or else the one LoRA file."""
    if chosen := adapter_names(names):
        return chosen
    for name in _LORA_FILES:
        if name in names:
            return [name]
    hint = inner_checkpoints_hint(folder)
    files = sorted(filter(_may_be_lora_file, names))
    if hint or not files or any(name in names for name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS)):
        raise _not_an_adapter(folder, hint)
    if len(files) > 1:
        raise WeightsmithError(f"source.lora: {folder} holds {listing(files)}. Name the file to merge.")
    return files


def adapter_files(path: Path) -> list[Path]:
    """A PEFT adapter's configuration and weights, or a LoRA file alone. `path` is one, or their folder."""
    if path.is_file() and path.name != ADAPTER_CONFIG:
        config = path.with_name(ADAPTER_CONFIG)
        if config.is_file() and path.name not in _LORA_FILES:
            return [config, path]
        if path.name in ADAPTER_WEIGHTS:
            raise _not_an_adapter(path.parent)
        return [path]
    folder = path if path.is_dir() else path.parent
    names = [file.name for file in folder.iterdir() if file.is_file()]
    return [folder / name for name in chosen_names(folder, names)]


def _may_be_lora_file(name: str) -> bool:
    is_hidden_or_inner = name.startswith(".") or "/" in name
    return name.endswith(CHECKPOINT_SUFFIXES) and not is_hidden_or_inner and not is_training_state(name)


def _not_an_adapter(folder: Path, hint: str = "") -> WeightsmithError:
    """The error for a `source.lora` that lacks an adapter's files. `hint` replaces the usual remedy."""
    remedy = hint or "Use the folder that save_pretrained wrote, or a diffusion model's LoRA file."
    return WeightsmithError(
        f"source.lora: {folder} is not a PEFT adapter, which has {ADAPTER_CONFIG} beside "
        f"{' or '.join(ADAPTER_WEIGHTS)}. {remedy}"
    )


def read_adapter_config(file: Path) -> dict[str, Any]:
    """Parse an adapter_config.json, within the limits for checkpoints."""
    return read_json(file, "bytes of configuration")
