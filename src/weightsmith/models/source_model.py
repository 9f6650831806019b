"""Asking a recipe's model, or its library, what the source's files leave open."""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from weightsmith.models.kinds.transformers.files import CONFIG, read_config
from weightsmith.schema.model import ModelSpec
from weightsmith.schema.source import Source
from weightsmith.storage.digests import digest_json
from weightsmith.storage.stamps import stamp
from weightsmith.transforms.source_model import SourceModel


class RecipeModel(SourceModel):
    """A recipe's model. `files` gives those that its kind reads, by their names in the model's folder."""

    def __init__(self, spec: ModelSpec, files: Callable[[], Mapping[str, Path]]) -> None:
        self._spec = spec
        self._files = cache(files)

    def key(self) -> str:
        if not (isinstance(self._spec.source, Source) and self._spec.source.needs_config):
            return ""
        stamps = {name: stamp(file) for name, file in self._files().items()}
        return digest_json([msgspec.to_builtins([self._spec.kind, self._spec.model]), stamps])

    def config(self) -> dict[str, Any]:
        if CONFIG not in self._files():
            return {}
        return read_config(self._files()[CONFIG])
