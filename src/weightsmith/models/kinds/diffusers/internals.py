"""The names of diffusers that are not public, apart from those for LoRA files."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.loaders import single_file, single_file_utils
from diffusers.pipelines import pipeline_loading_utils
from diffusers.utils.state_dict_utils import _TorchStateDict


def component_class(library: str, class_name: str) -> Any:
    """The class that an entry of model_index.json names. Its library is imported."""
    is_of_a_pipeline = hasattr(diffusers.pipelines, library)
    found, _ = pipeline_loading_utils.get_class_obj_and_candidates(
        library,
        class_name,
        pipeline_loading_utils.ALL_IMPORTABLE_CLASSES,
        diffusers.pipelines,
        is_of_a_pipeline,
    )
    return found


def optional_components(pipeline_class: Any) -> list[str]:
    return list(pipeline_class._optional_components)


def with_present_names(model: Any, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The state dict, with older names of attention blocks replaced as `from_pretrained` does."""
    model._fix_state_dict_keys_on_load(state)
    return state


def without_ignored(model: Any, unexpected: Iterable[str]) -> list[str]:
    """The names that `from_pretrained` would report."""
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    return [name for name in unexpected if not any(re.search(pattern, name) for pattern in ignored)]


def stays_in_float32(model: Any, name: str) -> bool:
    """Whether `from_pretrained` loads this tensor in float32, whatever type is asked for."""
    return not set(model._keep_in_fp32_modules or ()).isdisjoint(name.split("."))


def from_single_file(
    name: str, library: str, class_name: str, state: Mapping[str, torch.Tensor], folder: Path
) -> Any:
    """One component, as a pipeline's `from_single_file` makes it. None if the file doesn't hold it."""
    if name in single_file.SINGLE_FILE_OPTIONAL_COMPONENTS:
        return None
    try:
        return single_file.load_single_file_sub_model(
            library_name=library,
            class_name=class_name,
            name=name,
            checkpoint=_TorchStateDict(dict(state)),
            pipelines=diffusers.pipelines,
            is_pipeline_module=hasattr(diffusers.pipelines, library),
            cached_model_config_path=str(folder),
            local_files_only=True,
        )
    except single_file_utils.SingleFileComponentError:
        return None


def repository_for(state: Mapping[str, torch.Tensor]) -> str:
    """The repository on the Hub whose configuration `from_single_file` takes for these tensors."""
    return str(single_file_utils.fetch_diffusers_config(state)["pretrained_model_name_or_path"])
