"""Asking a recipe's model, or its library, what the source's files leave open."""

import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from weightsmith.models.kinds.base import KindSource
from weightsmith.models.kinds.components import ComponentKind
from weightsmith.models.kinds.diffusers import lora
from weightsmith.models.kinds.diffusers.files import CLASS_KEY
from weightsmith.models.kinds.registry import kind_of
from weightsmith.models.kinds.transformers.files import CONFIG, read_config
from weightsmith.models.saved_arguments import spec_with_saved_arguments
from weightsmith.schema.model import ModelSpec
from weightsmith.schema.source import Source
from weightsmith.storage.digests import digest_json
from weightsmith.storage.libraries import library_version
from weightsmith.storage.stamps import stamp
from weightsmith.toolchains.toolchain import ask_model_process, quiet_answer
from weightsmith.transforms.source import LoadedSource, load_source
from weightsmith.transforms.source_model import (
    AdapterOutline,
    LoraFile,
    LoraReadings,
    ModelLayout,
    Shape,
    SourceModel,
)

T = TypeVar("T")


class _Question(msgspec.Struct, frozen=True):
    """A call of one of the kind's methods, for any process. Paths are absolute."""

    spec: ModelSpec
    root: str
    locations: dict[str, str]
    files: dict[str, str]
    # The method's name, or a function that takes the kind first.
    method: str | Callable[..., Any]
    arguments: list[Any]


class RecipeModel(SourceModel):
    """A recipe's model.

    `locations` has the source's parts, and `files` gives those that the kind reads. `import_roots` are for a
    process that must not run the user's code, and starts another for it. A worker gives None.
    """

    def __init__(
        self,
        spec: ModelSpec,
        root: Path,
        locations: Mapping[str, Path | str],
        files: Callable[[], Mapping[str, Path]],
        import_roots: Sequence[str] | None,
    ) -> None:
        self._spec = spec
        self._root = root
        self._locations = locations
        self._files = cache(files)
        self._import_roots = import_roots
        self.is_configured = kind_of(spec).is_changed_by_adapters

    def key(self) -> str:
        # A single file is split into the components that the kind's files list.
        if not (self._spec.source_needs_config or isinstance(kind_of(self._spec), ComponentKind)):
            return ""
        stamps = {name: stamp(file) for name, file in self._files().items()}
        return digest_json([msgspec.to_builtins([self._spec.kind, self._spec.model]), stamps])

    def config(self) -> dict[str, Any]:
        if CONFIG not in self._files():
            return {}
        return read_config(self._files()[CONFIG])

    def layout(self, stored: Mapping[str, Shape], adapters: Sequence[AdapterOutline]) -> ModelLayout | None:
        spec = self._spec
        method: str | Callable[..., Any] = "layout"
        arguments: list[Any] = [dict(stored), list(adapters)]
        if not spec.has_model:
            # A config.json of transformers or diffusers says which model it is, also if the recipe doesn't.
            config = self.config()
            if CLASS_KEY in config and library_version("diffusers"):
                method, arguments = lora.lone_model_layout, [dict(stored)]
            elif "model_type" in config and "auto_map" not in config and library_version("transformers"):
                spec = replace(spec, kind={"name": "transformers"})
            else:
                return None
        layout: ModelLayout | None = self._ask(spec, method, arguments, ModelLayout | None)
        return layout

    def read_loras(self, stored: Mapping[str, Shape], files: Sequence[LoraFile]) -> LoraReadings | None:
        spec = self._spec
        is_pipeline = isinstance(kind_of(spec), lora.LoraKind)
        if not (is_pipeline or spec.model or CLASS_KEY in self.config()):
            return None
        readings: LoraReadings | None = self._ask(
            spec, lora.read_loras, [dict(stored), list(files)], LoraReadings | None
        )
        return readings

    def ask_kind(self, method: str, arguments: Sequence[Any], answer_type: type[T]) -> T | None:
        if not hasattr(kind_of(self._spec), method):
            return None
        answer: T | None = self._ask(self._spec, method, arguments, answer_type | None)
        return answer

    def _ask(
        self, spec: ModelSpec, method: str | Callable[..., Any], arguments: Sequence[Any], answer_type: Any
    ) -> Any:
        question = _Question(
            spec,
            os.path.abspath(self._root),
            {path: os.path.abspath(local) for path, local in self._locations.items()},
            {name: os.path.abspath(file) for name, file in self._files().items()},
            method,
            list(arguments),
        )
        is_imported = spec.model is None and "transformers" in sys.modules
        if self._import_roots is None or is_imported:
            return _call_kind(question)
        answer = ask_model_process(
            _answer, question=pickle.dumps(question), import_roots=list(self._import_roots)
        )
        return msgspec.msgpack.decode(answer, type=answer_type)


def _answer(question: bytes, import_roots: list[str]) -> Any:
    """In a new process: the answer, or an error's message. A worker makes the model again, and logs that."""
    asked: _Question = pickle.loads(question)
    os.chdir(asked.root)
    sys.path[:0] = map(os.path.abspath, import_roots)
    return quiet_answer(lambda: msgspec.msgpack.encode(_call_kind(asked)))


def _call_kind(question: _Question) -> Any:
    @cache
    def open_base() -> LoadedSource:
        source = question.spec.source
        assert isinstance(source, Source)
        base = replace(source, lora=(), mask=None)
        model = RecipeModel(question.spec, Path(question.root), question.locations, lambda: files, None)
        return load_source(base, lambda path: Path(question.locations[path]), model)

    files = {name: Path(file) for name, file in question.files.items()}
    spec = spec_with_saved_arguments(question.spec, open_base)
    kind = kind_of(spec, KindSource(Path(question.root), files, open_base))
    kind.require_libraries()
    if callable(question.method):
        return question.method(kind, *question.arguments)
    return getattr(kind, question.method)(*question.arguments)
