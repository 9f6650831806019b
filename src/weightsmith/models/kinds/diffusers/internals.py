"""The names of diffusers that are not public."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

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
        return single_file.load_single_file_sub_model(  # type: ignore[no-untyped-call]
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
    config = single_file_utils.fetch_diffusers_config(state)  # type: ignore[no-untyped-call]
    return str(config["pretrained_model_name_or_path"])


# For LoRA files.


class StateWithHeader(_TorchStateDict):
    """A file's tensors with its header's metadata. A loader copies what it is given, and would lose that."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], header: Mapping[str, str]) -> None:
        super().__init__(dict(tensors), dict(header))

    def copy(self) -> Self:
        return type(self)(self, self.metadata)


def lora_components(pipeline: Any) -> list[str]:
    """The names of the components on which a pipeline, or its class, puts LoRA layers."""
    return list(pipeline._lora_loadable_modules)


def remove_lora_layers(component: torch.nn.Module) -> None:
    """Put back the layers that peft has wrapped, as `unload_lora_weights` does for each component."""
    from diffusers.loaders.lora_base import _remove_text_encoder_monkey_patch

    _remove_text_encoder_monkey_patch(component)  # type: ignore[no-untyped-call]
