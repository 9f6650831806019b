"""The options of `kind: transformers`, and its folder: the configuration, the other files and the weights.

Nothing here imports the library.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from weightsmith.errors import CheckError, WeightsmithError, suggestion
from weightsmith.models.kinds.base import (
    ModelKind,
    NativeStorage,
    T,
    copy_files,
)
from weightsmith.models.kinds.side_files import SIDE_FILES, convert_card, is_copy
from weightsmith.models.kinds.transformers import files
from weightsmith.models.kinds.transformers.tasks import ALIASES, TASKS
from weightsmith.schema.base import doc
from weightsmith.schema.kind import KindOptions
from weightsmith.schema.source import Source

if TYPE_CHECKING:
    from weightsmith.tensors.weights import Weights
    from weightsmith.transforms.lora.merge import Merge


class TransformersOptions(KindOptions, frozen=True, kw_only=True):
    """The keys of `kind: {name: transformers}`."""

    task: Annotated[str | None, doc("What the model is for. Default: what its architecture says.")] = None
    cache: Annotated[bool, doc("Whether a decoder takes and returns its keys and values.")] = True
    merged: Annotated[bool, doc("For seq2seq: one decoder for the first step and the later ones.")] = True
    config: Annotated[dict[str, Any], doc("Values that replace those in config.json.")] = {}  # noqa: RUF012
    trust_remote_code: Annotated[bool, doc("Run the Python files that come with the model.")] = False

    def __post_init__(self) -> None:
        if self.task is not None and self.task not in TASKS | ALIASES:
            raise ValueError(
                f"unknown task '{self.task}'.{suggestion(self.task, TASKS)} "
                "For another one, leave task out, and write `inputs` and `outputs` in the recipe."
            )


class FolderKind(ModelKind[TransformersOptions]):
    """What a transformers model is on disk. Its native artifact is a folder that `from_pretrained` opens."""

    options_type = TransformersOptions
    libraries = ("transformers", "tokenizers")
    has_side_files = True
    native_suffix = ""
    native_keys = frozenset({"shard_size", "variant", "quantize"})
    quantized_libraries = ("compressed-tensors",)
    loads_stored_dtype = True
    is_changed_by_adapters = True

    def file_patterns(self) -> tuple[str, ...]:
        patterns = (
            files.CONFIG,
            *files.TOKENIZER_FILES,
            *files.PROCESSOR_FILES,
            *files.OTHER_FILES,
            SIDE_FILES,
        )
        if self.options.trust_remote_code:
            return (*patterns, "*.py")
        return patterns

    def with_adapter_files(
        self, base: dict[str, T], added: dict[str, T], adapters: Sequence[dict[str, T]]
    ) -> dict[str, T]:
        # The base has a tokenizer, so one that the recipe adds can only be the fine-tune's.
        patterns = (*files.TOKENIZER_FILES, *files.TOKENIZER_EXTRAS, *files.PROCESSOR_FILES)
        named = {name: file for name, file in added.items() if files.is_among(name, patterns)}
        return functools.reduce(files.with_adapter_files, (named, *adapters), added | base)

    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        if self._is_dequantized:
            facts["source.fold"] = True
        if self._merge:
            changed = (files.CONFIG, files.GENERATION_CONFIG)
            facts["what the adapter sets"] = [self._merge.changes(name) for name in changed]
        return facts

    def config(self) -> dict[str, Any]:
        """The model's config.json, as it holds for the weights that the recipe's source gives."""
        changes = self._merge.changes(files.CONFIG) if self._merge else {}
        return _with_values(self._base_config(), changes)

    def generation_config(self) -> dict[str, Any]:
        """The model's generation_config.json, with the special tokens of an adapter's tokenizer."""
        file = self.source.files.get(files.GENERATION_CONFIG)
        stored = files.read_config(file, files.GENERATION_CONFIG) if file else {}
        return stored | (self._merge.changes(files.GENERATION_CONFIG) if self._merge else {})

    def configured_folder(self, config: dict[str, Any]) -> Path:
        """The folder with the kind's files, after this configuration is written to it."""
        (self.folder / files.CONFIG).write_bytes(files.config_bytes(config))
        return self.folder

    def native_weights(self, weights: Weights) -> Weights:
        """The weights without the tensors that are tied to the embeddings: the loader ties them again."""
        weights = self._with_body_prefix(weights)
        if self.config().get("tie_word_embeddings") is False:
            return weights
        tied = set()
        for first, *others in weights.names_by_tensor().values():
            if "embed" in first or first.endswith(("shared.weight", "wte.weight")):
                tied.update(others)
        return weights.with_tensors({name: tensor for name, tensor in weights.items() if name not in tied})

    def store_native(
        self, weights: Weights, path: Path, threads: int | None, storage: NativeStorage
    ) -> dict[str, Any]:
        from weightsmith.checkpoints.writers.shards import write_customary

        config = self.config() | dict(storage.config)
        if dtype := storage.config.get("dtype") or files.main_dtype(weights):
            config = files.with_dtype(config, dtype)
        # The files as they are, without the changes that `write_side_files` makes for other runtimes.
        self._write_files(path, config)
        count = write_customary(
            path, "model", storage.variant, weights, storage.shard_size, threads, storage.scales
        )
        return {"shards": count} if count > 1 else {}

    def read_native(self, path: Path) -> Weights:
        from weightsmith.checkpoints.find import find_weights
        from weightsmith.checkpoints.open import open_checkpoint

        return find_weights(open_checkpoint(path), "")[1]

    def dtype_if_quantized(self, path: Path) -> str | None:
        config = files.read_config(path / files.CONFIG)
        if not config.get("quantization_config"):
            return None
        return str(config.get("dtype") or config.get("torch_dtype") or "float32")

    @property
    def _is_dequantized(self) -> bool:
        return isinstance(self.spec.source, Source) and "scales" in self.spec.source.fold

    @property
    def _merge(self) -> Merge | None:
        if isinstance(self.spec.source, Source) and self.spec.source.lora:
            return self.source.open().merge
        return None

    @property
    def _changes_generation(self) -> bool:
        return bool(self._merge and self._merge.changes(files.GENERATION_CONFIG))

    def _with_body_prefix(self, weights: Weights) -> Weights:
        """Where an adapter gives a bare model a head, the names that a model with one is saved under.

        transformers 4 takes a file without the prefix for a bare model, and leaves its head random.
        """
        if not (self._merge and self._merge.layout.prefix):
            return weights
        prefix, base = f"{self._merge.layout.prefix}.", self._merge.base
        has_new_head = any(name not in base and not name.startswith(prefix) for name in weights)
        pieces = self._merge.layout.pieces.items()
        stored = [(name, each[0].stored) for name, each in pieces if each and each[0].stored in base]
        is_bare = all(name.startswith(prefix) and not old.startswith(prefix) for name, old in stored)
        if not (has_new_head and is_bare):
            return weights
        return weights.with_tensors({prefix * (name in base) + name: each for name, each in weights.items()})

    def _base_config(self) -> dict[str, Any]:
        """config.json with the recipe's values, before what an adapter's tensors and tokens change."""
        if files.CONFIG not in self.source.files:
            raise WeightsmithError(
                f"kind transformers needs a {files.CONFIG}, and the checkpoint has none beside it. "
                "Name a folder or URL that has it: `kind: {name: transformers, files: FOLDER}`."
            )
        config = files.read_config(self.source.files[files.CONFIG])
        if file := self.source.files.get(files.ADAPTERS_CONFIG):
            trained = files.read_config(file)
            if trained.get("model_type") == config.get("model_type"):
                # It may have been trained on quantized weights, but it is merged into the base's.
                of_storage = ("quantization_config", "dtype", "torch_dtype")
                kept = {key: value for key, value in config.items() if key in of_storage}
                config = {key: value for key, value in trained.items() if key not in of_storage} | kept
        config.pop("transformers_weights", None)
        if self._is_dequantized:
            config.pop("quantization_config", None)
        return _with_values(config, self.options.config)

    def _copied_files(self) -> dict[str, Path]:
        """The files that an artifact gets as they are."""
        others = {files.CONFIG, files.ADAPTERS_CONFIG, files.ADAPTERS_TOKENIZER}
        if self._changes_generation:
            others.add(files.GENERATION_CONFIG)
        return {name: file for name, file in self.source.files.items() if name not in others}

    def _write_files(self, folder: Path, config: dict[str, Any]) -> None:
        copy_files(self._copied_files(), folder)
        convert_card(folder, self.spec)
        (folder / files.CONFIG).write_bytes(files.config_bytes(config))
        if self._changes_generation:
            (folder / files.GENERATION_CONFIG).write_bytes(files.config_bytes(self.generation_config()))

    def _check_files(self, path: Path) -> None:
        """Raise CheckError unless a folder has the source's files. A command may leave out mere documents."""
        generation = files.GENERATION_CONFIG
        if self._changes_generation and files.read_config(path / generation) != self.generation_config():
            raise CheckError(f"its {generation} is not the fine-tune's")
        for name, file in self._copied_files().items():
            copy = path / name
            is_needed = name.endswith(".json") or files.is_among(
                name, set(self.file_patterns()) - {SIDE_FILES}
            )
            if not (is_needed or copy.exists()):
                continue
            if not is_copy(name, file, copy, self.spec):
                raise CheckError(f"its {name} is not the source's")


def _with_values(config: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """The configuration with other values, and without what they outdate about the labels."""
    outdated: tuple[str, ...] = ()
    label_count = values.get("num_labels")
    if label_count and label_count != len(config.get("id2label") or ()):
        outdated = ("id2label", "label2id")
    elif "id2label" in values:
        outdated = ("num_labels", "label2id")
    return {key: value for key, value in config.items() if key not in outdated} | values
