"""What `kind: diffusers` does for `source.lora`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from weightsmith.models.kinds.base import KindOptionsT, ModelKind, Opened

if TYPE_CHECKING:
    from torch import nn

    from weightsmith.tensors.weights import Weights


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
