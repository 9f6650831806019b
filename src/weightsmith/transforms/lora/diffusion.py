"""A diffusion model's LoRA file, in diffusers' layout, kohya's, or another that diffusers loads.

Its keys don't say which module each tensor is for, nor always how it is scaled. So diffusers is asked.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from weightsmith.checkpoints.adapters import ADAPTER_CONFIG
from weightsmith.checkpoints.find import find_weights
from weightsmith.checkpoints.limits import Malformed, parse_json, refusal
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.schema.source import Adapter
from weightsmith.tensors.dtypes import DTYPES
from weightsmith.tensors.tensor import ArrayTensor, Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.lora.adapter import AdaptedLayer, OpenAdapter
from weightsmith.transforms.source_model import LoraFile, LoraReading, LoraTensor, ModelLayout, SourceModel

USE_DIFFUSERS = "Merge it with diffusers' fuse_lora, and use the saved result as the source."
USE_ITS_TRAINER = "Merge it with the tool that trained it, and use the result as the source."
_SETTINGS_KEY = "lora_adapter_metadata"
# The variants that have another formula than LoRA, by a part of their keys. They only word the refusal: any
# tensor that doesn't end up in a LoRA layer is refused.
_VARIANTS = {
    ".hada_": "LoHa",
    ".lokr_": "LoKr",
    ".oft_": "OFT",
    ".lora_mid.": "LoCon with a Tucker decomposition",
    ".dora_scale": "kohya's DoRA, whose magnitudes diffusers leaves out",
}


class DiffusionLora(OpenAdapter):
    """An opened LoRA file. It has its `parts` once `read_by_diffusers` has been called."""

    def __init__(self, file: Path, spec: Adapter) -> None:
        super().__init__(spec, file)
        self.reading = LoraReading("", {})
        checkpoint = open_checkpoint(file)
        _, self._tensors = find_weights(checkpoint, "")
        self._refuse_variants()
        for settings in self._settings_by_component(checkpoint.metadata):
            if self._checked_config(settings, _SETTINGS_KEY).target_parameters:
                raise self.refusal(f"it sets 'target_parameters'. {USE_ITS_TRAINER}")

    def take_reading(self, reading: LoraReading) -> None:
        """Take on the layers that diffusers has made of the file."""
        self.reading = reading
        for module, layer in reading.layers.items():
            self.parts[module] = {name: self._tensor(part) for name, part in layer.parts.items()}

    def layer(self, module: str, target: str, stacked: int = 1) -> AdaptedLayer:
        parts = self.parts[module]
        is_embedding = "embedding_A" in parts
        prefix = "embedding_" if is_embedding else ""
        down, up = parts[f"{prefix}A"], parts[f"{prefix}B"]
        rank = down.shape[0]
        scaling = self.reading.layers[module].scaling
        bias, magnitude = parts.get("B.bias"), parts.get("magnitude_vector")
        return AdaptedLayer(
            down, up, rank, scaling * rank, self.spec.scale * scaling, is_embedding, bias, magnitude
        )

    def _tensor(self, part: LoraTensor) -> Tensor:
        if part.key is not None:
            return self._tensors[part.key]
        dtype = DTYPES[part.dtype]
        return ArrayTensor(np.frombuffer(part.data, dtype.storage).reshape(part.shape), dtype)

    def _refuse_variants(self) -> None:
        for key in self._tensors:
            for mark, variant in _VARIANTS.items():
                if mark in key:
                    raise self.refusal(f"its {key!r} belongs to {variant}. {USE_ITS_TRAINER}")
        if not any("lora" in key.lower() for key in self._tensors):
            raise self.refusal("it has no LoRA tensors. Is it a whole model? That goes in source.path.")

    def _settings_by_component(self, header: Mapping[str, str]) -> list[dict[str, Any]]:
        """peft's settings in the header, where their keys are like `unet.lora_alpha`."""
        try:
            stated = parse_json((header.get(_SETTINGS_KEY) or "{}").encode(), f"its {_SETTINGS_KEY}")
        except Malformed as flaw:
            raise refusal(self.weights_file, flaw) from None
        components: dict[str, dict[str, Any]] = {}
        for key, value in stated.items():
            component, _, setting = key.rpartition(".")
            components.setdefault(component, {})[setting] = value
        return list(components.values())


def read_by_diffusers(loras: Sequence[DiffusionLora], base: Weights, model: SourceModel) -> ModelLayout:
    """Give each file its layers, and return the layout of the model that diffusers has put them on."""
    shapes = {name: tensor.shape for name, tensor in base.items()}
    files = [LoraFile(os.path.abspath(lora.weights_file), lora.name) for lora in loras]
    answer = model.read_loras(shapes, files)
    if answer is None:
        raise loras[0].refusal(
            f"without an {ADAPTER_CONFIG} beside it, it is taken for a diffusion model's LoRA, and the base "
            "is not known to be one of diffusers'. Use `kind: diffusers`, or the folder of one model with "
            "its config.json, such as unet/. For a PEFT adapter, use the folder that save_pretrained wrote."
        )
    for lora, reading in zip(loras, answer.readings, strict=True):
        lora.take_reading(reading)
    return answer.layout
