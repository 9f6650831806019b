"""`kind: transformers`, with all that its folder's consumers need."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightsmith.models.kinds.side_files import SIDE_FILES
from weightsmith.models.kinds.transformers.embedder import Embedder
from weightsmith.models.kinds.transformers.kind import TransformersKind
from weightsmith.models.kinds.transformers.version4 import adapt_folder
from weightsmith.schema.model import GraphSpec

if TYPE_CHECKING:
    from torch import nn

    from weightsmith.models.kinds.transformers.preprocessing import EncodedBatches


class CompleteKind(TransformersKind):
    """A transformers model with its side files, and with the modules of sentence-transformers."""

    def file_patterns(self) -> tuple[str, ...]:
        return (*super().file_patterns(), SIDE_FILES)

    @property
    def task(self) -> str | None:
        return super().task or self._embedder.default_task()

    def signature(self, module: nn.Module) -> GraphSpec | dict[str, GraphSpec]:
        return self._embedder.signature(super().signature(module), module)

    def validate_export(self, module: nn.Module) -> None:
        super().validate_export(module)
        self._embedder.validate_export(module)

    def callee(self, module: nn.Module, call: str) -> Callable[..., Any] | None:
        return super().callee(module, call) or self._embedder.callee(module, call)

    def write_side_files(self, folder: Path) -> None:
        super().write_side_files(folder)
        adapt_folder(folder, lambda: self._loader.tokenizer)
        self._embedder.write_side_files(folder)

    def _encoded(self, module: nn.Module) -> EncodedBatches:
        return self._embedder.batches(module) or super()._encoded(module)

    @cached_property
    def _embedder(self) -> Embedder:
        return Embedder(self, lambda: self._loader)
