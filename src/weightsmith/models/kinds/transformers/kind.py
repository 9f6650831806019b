"""`kind: transformers`: making and running the model. The library is imported only to do work."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from weightsmith.models.kinds.base import (
    CannotOpenError,
    Opened,
    Recognized,
)
from weightsmith.models.kinds.transformers import files
from weightsmith.models.kinds.transformers.embedder import Embedder
from weightsmith.models.kinds.transformers.folder import FolderKind
from weightsmith.models.kinds.transformers.tasks import ALIASES, Obstacles
from weightsmith.models.kinds.transformers.version4 import adapt_folder
from weightsmith.schema.model import GraphSpec, ModelSpec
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


class TransformersKind(FolderKind):
    """A transformers model, also with the modules of sentence-transformers after it."""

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

    @property
    def task(self) -> str | None:
        """The recipe's task, under its name in TASKS."""
        task = self.options.task
        if task in ALIASES:
            return ALIASES[task]
        return task or self._embedder.default_task()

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

        signature = model_signature(
            module, self._inputs, self._encoded, self.options.cache, self.options.merged
        )
        return self._embedder.signature(signature, module)

    def validate_export(self, module: nn.Module) -> None:
        from weightsmith.models.kinds.transformers.obstacles import refuse_export

        refuse_export(module, self._inputs, self.options.cache)
        self._embedder.validate_export(module)

    def obstacles(self, adapters: Sequence[AdapterOutline], exports: bool) -> Obstacles:
        """For `init`: what would fail, as far as the model shows it without its weights."""
        from weightsmith.models.kinds.transformers.obstacles import find_obstacles

        reason = self._embedder.missing_score() if exports else None
        found = find_obstacles(self._inputs, adapters, exports and not reason)
        return replace(found, to_export=reason) if reason else found

    @property
    def shares_passes(self) -> bool:
        return self.makes_model and not self.options.trust_remote_code and not self.spec.prepare

    def callee(self, module: nn.Module, call: str) -> Callable[..., Any] | None:
        from weightsmith.models.kinds.transformers.generation import callee
        from weightsmith.models.kinds.transformers.multimodal import MEDIA, run_with_media

        if any(call == medium.call for medium in MEDIA):
            return functools.partial(run_with_media, module)
        return callee(module, call) or self._embedder.callee(module, call)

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
        adapt_folder(folder, lambda: self._loader.tokenizer)
        self._embedder.write_side_files(folder)

    def left_out_of_exports(self) -> list[str]:
        return self._embedder.left_out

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
        self._check_files(path)
        if self.dtype_if_quantized(path):
            from weightsmith.models.kinds.transformers.quantized import open_quantized

            return open_quantized(self._loader, path, attention)
        return self._loader.reopen(path, files.main_dtype(self.read_native(path)), attention)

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
        return self._embedder.batches(module) or self._inputs.encoded(module)

    @cached_property
    def _inputs(self) -> ModelInputs:
        from weightsmith.models.kinds.transformers.inputs import ModelInputs

        return ModelInputs(self._loader, self.spec, self.source.root, self.task)

    @cached_property
    def _embedder(self) -> Embedder:
        return Embedder(self, lambda: self._loader)


def _has_processor(folder: Path) -> bool:
    return files.has_any(os.listdir(folder), (*files.TOKENIZER_FILES, *files.PROCESSOR_FILES))
