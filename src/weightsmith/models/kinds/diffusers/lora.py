"""What `source.lora` asks about a pipeline, or about one of diffusers' models by itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from weightsmith.errors import WeightsmithError
from weightsmith.models.kinds.base import KindOptionsT, ModelKind, Opened
from weightsmith.models.kinds.diffusers.files import CLASS_KEY
from weightsmith.models.kinds.transformers.files import CONFIG, read_config
from weightsmith.storage.libraries import library_version

if TYPE_CHECKING:
    from torch import nn

    from weightsmith.tensors.weights import Weights
    from weightsmith.transforms.source_model import AdapterOutline, LoraFile, LoraReadings, ModelLayout, Shape


class LoraKind(ModelKind[KindOptionsT], ABC):
    """A kind whose model is a pipeline, on which diffusers puts LoRA files."""

    @abstractmethod
    def pipeline_class(self) -> Any:
        """The library's class of the pipeline."""

    @abstractmethod
    def empty_module(self) -> nn.Module:
        """The components on the meta device, with the library's pipeline as `.pipeline`."""

    @abstractmethod
    def load(self, weights: Weights) -> Opened:
        """As `empty_module`, with these weights."""

    def layout(self, stored: Mapping[str, Shape], adapters: Sequence[AdapterOutline]) -> ModelLayout | None:
        if not self.makes_model:
            return super().layout(stored, adapters)
        return _layout(self.empty_module(), stored)


def read_loras(
    kind: ModelKind[Any], stored: Mapping[str, Shape], files: Sequence[LoraFile]
) -> LoraReadings | None:
    """What diffusers makes of each file on the recipe's model. None if that is not one of its models."""
    if absent := [name for name in ("diffusers", "peft") if library_version(name) is None]:
        raise WeightsmithError(
            f"source.lora: {files[0].name} is no PEFT adapter. As a diffusion model's LoRA it is read with "
            f"diffusers and peft. Run: pip install {' '.join(absent)}"
        )
    from weightsmith.models.kinds.diffusers.lora_reading import read_lora
    from weightsmith.transforms.source_model import LoraReadings

    module = _empty_model(kind)
    if module is None:
        return None
    layout = _layout(module, stored)
    return LoraReadings(layout, [read_lora(file, partial(_empty_model, kind)) for file in files])


def lone_model_layout(kind: ModelKind[Any], stored: Mapping[str, Shape]) -> ModelLayout | None:
    """The layout of the model that the config.json names. None if diffusers has no such class."""
    module = _empty_model(kind)
    if module is None:
        return None
    return _layout(module, stored)


def _empty_model(kind: ModelKind[Any]) -> Any:
    """The recipe's pipeline or model on the meta device. None if it is not one of diffusers'."""
    import diffusers
    import torch

    from weightsmith.models.cpu_only import cpu_only
    from weightsmith.models.seeding import seeded
    from weightsmith.models.targets import user_code

    if isinstance(kind, LoraKind) and kind.makes_model:
        return kind.empty_module()
    if kind.spec.model is not None:
        from weightsmith.models.kinds.diffusers.lora_loaders import takes_lora_files

        with seeded(kind.spec.seed), cpu_only():
            module = ModelKind.build(kind)
        return module.to("meta") if takes_lora_files(module) else None
    config = read_config(kind.source.files[CONFIG])
    model_class: Any = getattr(diffusers, str(config.get(CLASS_KEY)), None)
    if not (isinstance(model_class, type) and issubclass(model_class, torch.nn.Module)):
        return None
    with user_code(f"making the {config[CLASS_KEY]} of the base's {CONFIG}"), torch.device("meta"):
        return model_class.from_config(config)  # type: ignore[attr-defined]


def _layout(module: nn.Module, stored: Mapping[str, Shape]) -> ModelLayout:
    """The module's layout. transformers stores a component under other names than it has in memory."""
    from msgspec.structs import replace

    from weightsmith.models.layout import layout_of

    layout = layout_of(module, stored)
    pieces = dict(layout.pieces)
    for name, component in module.named_children():
        if not any(each.__module__.startswith("transformers.") for each in type(component).__mro__):
            continue
        from weightsmith.models.kinds.transformers.conversions import stored_pieces

        prefix = f"{name}."
        own = {key.removeprefix(prefix): shape for key, shape in stored.items() if key.startswith(prefix)}
        for parameter, found in stored_pieces(component, own)[0].items():
            pieces[prefix + parameter] = [replace(piece, stored=prefix + piece.stored) for piece in found]
    return replace(layout, pieces=pieces)
