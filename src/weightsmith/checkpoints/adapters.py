"""The files of a PEFT adapter: its configuration, and its tensors."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.folders import ADAPTER_WEIGHTS, inner_checkpoints_hint
from weightsmith.checkpoints.limits import Malformed, PastLimit, parse_json, refusal
from weightsmith.errors import WeightsmithError

ADAPTER_CONFIG = "adapter_config.json"


def adapter_names(names: Collection[str]) -> list[str]:
    """The configuration and the weights among a folder's file names. Empty unless it has both."""
    if ADAPTER_CONFIG in names:
        for weights in ADAPTER_WEIGHTS:
            if weights in names:
                return [ADAPTER_CONFIG, weights]
    return []


def is_adapter_folder(path: Path) -> bool:
    return path.is_dir() and bool(adapter_names(os.listdir(path)))


def adapter_files(path: Path) -> list[Path]:
    """The configuration, then the weights. `path` is their folder, or one of the two."""
    folder = path if path.is_dir() else path.parent
    if path.is_file() and path.name != ADAPTER_CONFIG and (folder / ADAPTER_CONFIG).is_file():
        return [folder / ADAPTER_CONFIG, path]
    if not is_adapter_folder(folder):
        raise not_an_adapter(folder, inner_checkpoints_hint(folder))
    return [folder / name for name in adapter_names(os.listdir(folder))]


def not_an_adapter(folder: object, hint: str = "") -> WeightsmithError:
    """The error for a `source.lora` that lacks an adapter's files. `hint` replaces the usual remedy."""
    return WeightsmithError(
        f"source.lora: {folder} is not a PEFT adapter, which has {ADAPTER_CONFIG} beside "
        f"{' or '.join(ADAPTER_WEIGHTS)}. {hint or 'Use the folder that save_pretrained wrote.'}"
    )


def read_adapter_config(file: Path) -> dict[str, Any]:
    """Parse an adapter_config.json, within the limits for checkpoints."""
    try:
        if file.stat().st_size > limits.DESCRIPTION_BYTES:
            raise PastLimit(limits.DESCRIPTION_BYTES, "bytes of configuration")
        return parse_json(file.read_bytes(), "its text")
    except Malformed as flaw:
        raise refusal(file, flaw) from None
    except OSError as error:
        raise WeightsmithError(f"{file} can't be read: {error.strerror}") from None
