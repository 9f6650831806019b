"""`kind: transformers`: its options, its files and its folder. The library is imported only to do work."""

from __future__ import annotations

import contextlib
import filecmp
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from weightsmith.errors import CheckError, WeightsmithError, suggestion
from weightsmith.models.kinds.base import (
    CannotOpenError,
    ModelKind,
    NativeStorage,
    Opened,
    Recognized,
    T,
    copy_files,
)
from weightsmith.models.kinds.transformers import files
from weightsmith.models.kinds.transformers.tasks import ALIASES, TASKS, Obstacles
from weightsmith.schema.base import doc
from weightsmith.schema.kind import KindOptions
from weightsmith.schema.model import GraphSpec, ModelSpec
from weightsmith.schema.source import Source
from weightsmith.tracking.hooks.origins import busy

if TYPE_CHECKING:
    from torch import nn

    from weightsmith.checkpoints.checkpoint import Checkpoint
    from weightsmith.models.kinds.base import Batches
    from weightsmith.models.kinds.transformers.inputs import ModelInputs
    from weightsmith.models.kinds.transformers.loading import PretrainedLoader
    from weightsmith.models.kinds.transformers.preprocessing import EncodedBatches
    from weightsmith.tensors.weights import Weights
    from weightsmith.transforms.lora.merge import Merge
    from weightsmith.transforms.source_model import AdapterOutline, ModelLayout, Shape

_SHARD_SIZE = 5 * 10**9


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


class TransformersKind(ModelKind[TransformersOptions]):
    """A transformers model. Its native artifact is a folder that `from_pretrained` opens."""

    options_type = TransformersOptions
    libraries = ("transformers", "tokenizers")
    has_side_files = True
    native_suffix = ""
    native_keys = frozenset({"shard_size", "quantize"})
    quantized_libraries = ("compressed-tensors",)
    loads_stored_dtype = True
    is_changed_by_adapters = True

    @classmethod
    def recognize(cls, folder: Path | None, checkpoint: Checkpoint) -> Recognized | None:
        if folder is None or not (folder / files.CONFIG).is_file():
            return None
        config = files.read_config(folder / files.CONFIG)
        if "model_type" not in config or "pretrained_cfg" in config:
            return None
        options = {}
        lines = []
        if any(str(name).endswith("ForCausalLM") for name in config.get("architectures") or ()):
            lines.append("  # fp8: {format: native, quantize: fp8}   # 8-bit weights, for a server")
        if not _has_processor(folder):
            # A Trainer that wasn't given the tokenizer leaves it out, and scripts save it one level up.
            if folder.name.startswith("checkpoint-") and _has_processor(folder.parent):
                options["files"] = [folder.parent]
            else:
                lines.append(
                    "# It has no tokenizer or processor. Name a folder or URL with one under kind.files."
                )
        if "auto_map" in config:
            lines.append("# It comes with Python files. To run them, set kind.trust_remote_code.")
        return Recognized(options, lines=tuple(lines))

    def file_patterns(self) -> tuple[str, ...]:
        patterns = (files.CONFIG, *files.TOKENIZER_FILES, *files.PROCESSOR_FILES, *files.OTHER_FILES)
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

    @property
    def task(self) -> str | None:
        """The recipe's task, under its name in TASKS."""
        task = self.options.task
        if task in ALIASES:
            return ALIASES[task]
        return task

    def configured_folder(self, config: dict[str, Any]) -> Path:
        """The folder with the kind's files, after this configuration is written to it."""
        (self.folder / files.CONFIG).write_bytes(files.config_bytes(config))
        return self.folder

    def layout(self, stored: Mapping[str, Shape], adapters: Sequence[AdapterOutline]) -> ModelLayout | None:
        if not self.makes_model:
            return super().layout(stored, adapters)
        from weightsmith.models.kinds.transformers.fine_tunes import fine_tuned_layout

        loader = self._new_loader(self._base_config())
        tokenizer = loader.tokenizer if files.ADAPTERS_TOKENIZER in self.source.files else None
        with loader.library_errors("fitting the model to the adapter"):
            return fine_tuned_layout(loader, stored, adapters, tokenizer)

    def open_source(self) -> Opened | None:
        return self._open_own_files(self._loader.load)

    def open_dequantized(self) -> Opened | None:
        from weightsmith.checkpoints.find import find_weights

        quantization = files.read_config(self.source.files[files.CONFIG]).get("quantization_config")
        # For other methods the library keeps the weights quantized, or fetches kernels.
        if not quantization or quantization.get("quant_method") not in ("fp8", "compressed-tensors"):
            return None
        block = quantization.get("weight_block_size") or ()
        for tensor in find_weights(self.source.open().checkpoint, None, dequantize=True)[1].values():
            lengths = zip(tensor.shape[-2:], block, strict=False)
            if tensor.dtype.itemsize == 1 and any(
                size > length and size % length for size, length in lengths
            ):
                raise CannotOpenError(
                    "transformers takes all blocks for equally long, and its last are short"
                )
        return self._open_own_files(
            lambda checkpoint: self._loader.load_dequantized(checkpoint, quantization)
        )

    def open_base(self, merge: Merge) -> Opened:
        if self.source.open().is_plain and not self._is_dequantized:
            with contextlib.suppress(CannotOpenError):
                if opened := self._open_own_files(lambda checkpoint: self._loader.load(checkpoint, merge)):
                    return opened
        return self._loader.load(merge.base, merge)

    def load(self, weights: Weights) -> Opened:
        return self._loader.load(weights)

    def signature(self, module: nn.Module) -> GraphSpec | dict[str, GraphSpec]:
        from weightsmith.models.kinds.transformers.signatures import model_signature

        return model_signature(module, self._inputs, self._encoded, self.options.cache, self.options.merged)

    def validate_export(self, module: nn.Module) -> None:
        from weightsmith.models.kinds.transformers.obstacles import refuse_export

        refuse_export(module, self._inputs, self.options.cache)

    def obstacles(self, adapters: Sequence[AdapterOutline], exports: bool) -> Obstacles:
        """For `init`: what would fail, as far as the model shows it without its weights."""
        from weightsmith.models.kinds.transformers.obstacles import find_obstacles

        return find_obstacles(self._inputs, adapters, exports)

    @property
    def shares_passes(self) -> bool:
        return self.makes_model and not self.options.trust_remote_code and not self.spec.prepare

    def callee(self, module: nn.Module, call: str) -> Callable[..., Any] | None:
        from weightsmith.models.kinds.transformers.generation import callee
        from weightsmith.models.kinds.transformers.multimodal import MEDIA, run_with_media

        if any(call == medium.call for medium in MEDIA):
            return functools.partial(run_with_media, module)
        return callee(module, call)

    def batches(self, module: Callable[[], nn.Module], graph: ModelSpec) -> Batches:
        from weightsmith.models.kinds.transformers.decoder_inputs import batches_for
        from weightsmith.models.kinds.transformers.multimodal import MEDIA

        for medium in MEDIA:
            if graph.call == medium.call:
                return self._inputs.prompts(module(), medium)
        return batches_for(graph.call, module, self._encoded(module()))

    def class_names(self, module: nn.Module) -> Mapping[str, int]:
        names = getattr(module.config, "id2label", None) or {}
        return {str(name): int(index) for index, name in names.items()}

    def write_side_files(self, folder: Path) -> None:
        self._write_files(folder, self.config())
        # Outside Python, only this form of a tokenizer is read.
        if "tokenizer.json" not in self.source.files:
            text = self._loader.tokenizer_json()
            if text:
                (folder / "tokenizer.json").write_bytes(text.encode())
        if file := self.source.files.get(files.TOKENIZER_CONFIG):
            settings = files.read_config(file, files.TOKENIZER_CONFIG)
            # Optimum needs transformers 4, which knows this class only by the name that both versions take.
            if settings.get("tokenizer_class") == "TokenizersBackend":
                settings["tokenizer_class"] = "PreTrainedTokenizerFast"
                (folder / files.TOKENIZER_CONFIG).write_bytes(files.config_bytes(settings))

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
        from weightsmith.checkpoints.writers.safetensors import write_safetensors
        from weightsmith.checkpoints.writers.shards import split_into_shards, write_shards

        config = self.config() | dict(storage.config)
        if dtype := storage.config.get("dtype") or files.main_dtype(weights):
            config = files.with_dtype(config, dtype)
        # The files as they are, without the changes that `write_side_files` makes for other runtimes.
        self._write_files(path, config)
        metadata = {"format": "pt"}
        shards = split_into_shards(weights, "model", storage.shard_size or _SHARD_SIZE)
        if len(shards) <= 1:
            write_safetensors(path / files.WEIGHTS, weights, metadata, threads, storage.scales)
            return {}
        write_shards(path / files.WEIGHTS_INDEX, shards, metadata, threads, storage.scales)
        return {"shards": len(shards)}

    def read_native(self, path: Path) -> Weights:
        from weightsmith.checkpoints.find import find_weights
        from weightsmith.checkpoints.open import open_checkpoint

        # The loader takes the single file if there are both.
        file = path / files.WEIGHTS
        if not file.exists() and (path / files.WEIGHTS_INDEX).exists():
            file = path / files.WEIGHTS_INDEX
        return find_weights(open_checkpoint(file), "")[1]

    def dtype_if_quantized(self, path: Path) -> str | None:
        config = files.read_config(path / files.CONFIG)
        if not config.get("quantization_config"):
            return None
        return str(config.get("dtype") or config.get("torch_dtype") or "float32")

    def reopen(self, path: Path) -> Opened:
        import torch

        opened = self._open_folder(path, attention="eager")
        # The library's own method refuses a quantized model, even once its weights are unpacked.
        torch.nn.Module.float(opened.module)
        return opened

    def reopen_as_stored(self, path: Path) -> Opened:
        # The library's own choice of attention keeps its scores in float32, where the plain one may overflow.
        return self._open_folder(path, attention=None)

    def _open_folder(self, path: Path, attention: str | None) -> Opened:
        generation = files.GENERATION_CONFIG
        if self._changes_generation and files.read_config(path / generation) != self.generation_config():
            raise CheckError(f"its {generation} is not the fine-tune's")
        for name, file in self._copied_files().items():
            copy = path / name
            if not copy.is_file() or not filecmp.cmp(file, copy, shallow=False):
                raise CheckError(f"its {name} is not the source's")
        if self.dtype_if_quantized(path):
            from weightsmith.models.kinds.transformers.quantized import open_quantized

            return open_quantized(self._loader, path, attention)
        return self._loader.reopen(path, files.main_dtype(self.read_native(path)), attention)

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
        (folder / files.CONFIG).write_bytes(files.config_bytes(config))
        if self._changes_generation:
            (folder / files.GENERATION_CONFIG).write_bytes(files.config_bytes(self.generation_config()))

    def _open_own_files(self, load: Callable[[Sequence[Path]], Opened]) -> Opened | None:
        """Have the library read the checkpoint's files. It reads a torch file with `weights_only`."""
        checkpoint = self.source.open().checkpoint
        if checkpoint.container not in ("safetensors", "shards", "torch") or checkpoint.member:
            return None
        # Outside `busy`, so that importing the model's code is tracked.
        self._loader.model_class(self._loader.config())
        # The source's tensors are facts already. Tracking this read would add the files' paths to them.
        with busy:
            return load(checkpoint.files)

    @cached_property
    def _loader(self) -> PretrainedLoader:
        return self._new_loader(self.config())

    def _new_loader(self, config: dict[str, Any]) -> PretrainedLoader:
        self.require_libraries()
        from weightsmith.models.kinds.transformers.loading import PretrainedLoader

        return PretrainedLoader(self.configured_folder(config), self.task, self.options.trust_remote_code)

    def _encoded(self, module: nn.Module) -> EncodedBatches:
        """The batches for what the model takes: texts, images or sounds."""
        return self._inputs.encoded(module)

    @cached_property
    def _inputs(self) -> ModelInputs:
        from weightsmith.models.kinds.transformers.inputs import ModelInputs

        return ModelInputs(self._loader, self.spec, self.source.root, self.task)


def _with_values(config: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """The configuration with other values, and without what they outdate about the labels."""
    outdated: tuple[str, ...] = ()
    label_count = values.get("num_labels")
    if label_count and label_count != len(config.get("id2label") or ()):
        outdated = ("id2label", "label2id")
    elif "id2label" in values:
        outdated = ("num_labels", "label2id")
    return {key: value for key, value in config.items() if key not in outdated} | values


def _has_processor(folder: Path) -> bool:
    return files.has_any(os.listdir(folder), (*files.TOKENIZER_FILES, *files.PROCESSOR_FILES))
