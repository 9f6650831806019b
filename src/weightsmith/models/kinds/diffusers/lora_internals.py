"""The private names of diffusers that loading a LoRA file takes."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from diffusers.utils.state_dict_utils import _TorchStateDict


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
