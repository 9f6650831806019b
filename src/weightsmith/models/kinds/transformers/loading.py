"""Having the library make the model from its configuration, and telling which tensors didn't fit."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.models.kinds.base import NoSignatureError, Opened
from weightsmith.models.kinds.transformers import files
from weightsmith.models.kinds.transformers.tasks import TASKS
from weightsmith.models.torch_interop import to_state_dict
from weightsmith.tensors.weights import Weights

# Parts of pretraining that published checkpoints keep or lack at will. No task's outputs read them.
_LEFTOVERS = ("pooler.", "cls.seq_relationship.", "num_batches_tracked", "masked_spec_embed")
_BY_HAND = "Set kind.task, or write `model: {_target_: ...}` and `inputs` in the recipe."
library: Any = transformers


class Loader:
    def __init__(self, folder: Path, task: str | None, trust_remote_code: bool) -> None:
        self._folder, self._task, self._trusts = folder, task, trust_remote_code
        self._names = os.listdir(folder)
        library.utils.logging.disable_progress_bar()

    def load(self, weights: Weights) -> Opened:
        config = self._config(self._folder)
        if getattr(config, "quantization_config", None):
            raise WeightsmithError(
                "the model's weights are quantized. Add `source.fold: [scales]` to get their plain values."
            )
        kind = self._model_class(config)
        with self._explaining(f"making {kind.__name__}"):
            return self._open(
                kind, None, config=config, state_dict=to_state_dict(weights), dtype=torch.float32
            )

    def reopen(self, path: Path, dtype: str | None) -> Opened:
        opened = self._open(self._model_class(self._config(path), path), path)
        found = sorted({str(each.dtype).removeprefix("torch.") for each in opened.module.parameters()})
        if dtype and dtype not in found:
            raise CheckError(f"its weights are {dtype}, and transformers loads them as {listing(found)}")
        opened.module.float()
        return opened

    def task_of(self, module: torch.nn.Module) -> str:
        name = type(module).__name__
        if task := self._task or self._task_of_class(name, getattr(module, "config", None)):
            return task
        raise NoSignatureError(
            f"{name} is for none of the tasks whose inputs are known. Write `inputs` and `outputs` in the "
            "recipe, such as inputs: {pixel_values: {shape: [batch, 3, 224, 224]}} and outputs: [logits]."
        )

    @cached_property
    def tokenizer(self) -> Any:
        return self._new_tokenizer()

    def tokenizer_json(self) -> str | None:
        # A new one, since a tokenizer remembers how it was last told to truncate.
        backend = getattr(self._new_tokenizer(), "backend_tokenizer", None)
        return backend and str(backend.to_str(pretty=True))

    @cached_property
    def image_processor(self) -> Any:
        # From its module, since the package offers it only where torchvision is installed.
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        return self._processor(AutoImageProcessor)

    @cached_property
    def feature_extractor(self) -> Any:
        return self._processor(library.AutoFeatureExtractor)

    def _new_tokenizer(self) -> Any:
        # Without its files, the library would make up a tokenizer that knows no word.
        if not files.has_any(self._names, files.TOKENIZER_FILES):
            return None
        with self._explaining("reading the tokenizer"):
            return library.AutoTokenizer.from_pretrained(self._folder, trust_remote_code=self._trusts)

    def _processor(self, kind: Any) -> Any:
        if not files.has_any(self._names, files.PROCESSOR_FILES):
            return None
        with self._explaining("reading the processor"):
            return kind.from_pretrained(self._folder, trust_remote_code=self._trusts)

    def _config(self, folder: Path) -> Any:
        written = files.read_config(folder / files.CONFIG)
        model_type = written.get("model_type")
        if "auto_map" in written and not self._trusts and model_type not in library.CONFIG_MAPPING:
            raise WeightsmithError(
                f"the architecture '{model_type}' is defined by Python files that come with the model. Read "
                "them, and if you trust them write `kind: {name: transformers, trust_remote_code: true}`."
            )
        if "auto_map" not in written and model_type not in library.CONFIG_MAPPING:
            raise WeightsmithError(
                f"transformers {library.__version__} has no architecture '{model_type}'. Upgrade it, or "
                "leave out `kind` and write `model: {_target_: ...}` and `inputs` in the recipe."
            )
        with self._explaining(f"reading {files.CONFIG}"):
            return library.AutoConfig.from_pretrained(folder, trust_remote_code=self._trusts)

    def _own_classes(self, config: Any) -> dict[str, str]:
        """The model's own code for each Auto class, as `module.Class`, if it may be run."""
        return dict(getattr(config, "auto_map", None) or {}) if self._trusts else {}

    def _model_class(self, config: Any, folder: Path | None = None) -> Any:
        saved, own = (config.architectures or [None])[0], self._own_classes(config)
        saved_task = saved and self._task_of_class(saved, config)
        if saved and self._task in (None, saved_task):
            references = [each for each in own.values() if str(each).endswith(f".{saved}")]
            if references:
                return self._own_class(references[0], folder)
            with self._explaining(f"importing {saved}"):
                found = getattr(library, saved, None)
            if isinstance(found, type) and issubclass(found, library.PreTrainedModel):
                return found
            raise WeightsmithError(
                f"transformers has no class {saved}, which {files.CONFIG} names. {_BY_HAND}"
            )
        task = self._task or "feature-extraction"
        for auto, table in TASKS[task].classes.items():
            if auto in own:
                return self._own_class(own[auto], folder)
            if names := _architectures(table, config.model_type):
                return getattr(library, names[0])
        raise WeightsmithError(
            f"kind.task: transformers has no '{config.model_type}' model for {task}. "
            "Leave task out, or write `model: {_target_: ...}` and `inputs` in the recipe."
        )

    def _own_class(self, reference: str, folder: Path | None) -> Any:
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        with self._explaining(f"importing {reference}"):
            return get_class_from_dynamic_module(reference, folder or self._folder)

    def _task_of_class(self, name: str, config: Any) -> str | None:
        own = self._own_classes(config)
        for key, task in TASKS.items():
            for auto, table in task.classes.items():
                if own.get(auto, "").endswith(f".{name}") or name in _architectures(table):
                    return key
        return None

    def _open(self, kind: Any, path: Path | None, **arguments: Any) -> Opened:
        # The plain attention is the one that every exporter can follow.
        module, report = kind.from_pretrained(
            path,
            attn_implementation="eager",
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **arguments,
        )
        if misshapen := sorted(report["mismatched_keys"]):
            shapes = (
                f"{n} is {list(a)} in the checkpoint and {list(b)} in the model" for n, a, b in misshapen
            )
            raise WeightsmithError(
                f"the weights don't fit the model: {listing(shapes, 3)}. Check its {files.CONFIG}, "
                "whose values kind.config can replace."
            )
        module.config.return_dict, module.config.use_cache = True, False
        if getattr(module, "_can_set_experts_implementation", bool)():
            module.register_forward_pre_hook(_choose_experts)
        missing, unexpected = sorted(report["missing_keys"]), sorted(report["unexpected_keys"])
        saved = self._config(self._folder).architectures if self._task else None
        if saved and kind.__name__ not in saved:
            # The head of the task that it was trained for is left out on purpose.
            prefix = f"{module.base_model_prefix}."
            parts = {name for name, _ in module.base_model.named_children()}
            unexpected = [n for n in unexpected if n.removeprefix(prefix).partition(".")[0] in parts]
        # A classifier does read the pooler, so it may be missing only from a model without a head.
        spare = _LEFTOVERS if module.base_model is module else _LEFTOVERS[1:]
        for name in (name for name in missing if any(part in name for part in spare)):
            # If an output reads it after all, the check sees that.
            if (tensor := module.state_dict()[name]).is_floating_point():
                tensor.fill_(torch.nan)
        return Opened(
            module,
            [name for name in missing if not any(part in name for part in spare)],
            [name for name in unexpected if not any(part in name for part in _LEFTOVERS)],
        )

    @contextmanager
    def _explaining(self, doing: str) -> Iterator[None]:
        try:
            yield
        except (WeightsmithError, MemoryError):
            raise
        except Exception as error:
            text = " ".join(str(error).replace(str(self._folder), "the model's folder").split())
            raise WeightsmithError(
                f"transformers failed {doing}: {type(error).__name__}: {text[:600]}"
            ) from error


def _choose_experts(module: Any, arguments: Any) -> None:
    """A loop over the experts that tokens chose can't be traced. A gather can, but takes far more memory."""
    is_traced = torch.jit.is_tracing() or torch.compiler.is_exporting()  # type: ignore[attr-defined, no-untyped-call]
    module.config._experts_implementation = "batched_mm" if is_traced else "eager"


def _architectures(table: str, model_type: str | None = None) -> list[str]:
    by_type = getattr(modeling_auto, f"{table}_MAPPING_NAMES", {})
    entries = by_type.values() if model_type is None else [by_type.get(model_type, ())]
    return [name for entry in entries for name in ([entry] if isinstance(entry, str) else entry)]
