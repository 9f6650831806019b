"""Having the library make the model from its configuration, and telling which tensors didn't fit."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers

from weightsmith.checkpoints.folders import variant_in
from weightsmith.checkpoints.open import checkpoint_files, open_checkpoint
from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.models.kinds.base import CannotOpenError, Opened, library_errors
from weightsmith.models.kinds.transformers import files, internals
from weightsmith.models.kinds.transformers.tasks import ADAPTER_TASKS, TASKS
from weightsmith.models.torch_interop import to_state_dict
from weightsmith.storage.sharing import link_for_reading
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.source_model import AdapterOutline

if TYPE_CHECKING:
    from weightsmith.transforms.lora.merge import Merge

# Parts of pretraining that published checkpoints may or may not contain. No task's outputs read them.
_LEFTOVERS = ("cls.seq_relationship.", "num_batches_tracked", "masked_spec_embed")
# Another such part, but one that a classifier's head does read.
_POOLER = "pooler."
_BY_HAND = "Set kind.task, or write `model: {_target_: ...}` and `inputs` in the recipe."
# The same module without its types, which are incomplete.
library: Any = transformers


class PretrainedLoader:
    """Makes the model, its tokenizer and its processors from a folder that has all files but the weights."""

    def __init__(self, folder: Path, task: str | None, trust_remote_code: bool) -> None:
        self._folder = folder
        self._task = task
        self._trust_remote_code = trust_remote_code
        self._file_names = os.listdir(folder)
        library.utils.logging.disable_progress_bar()

    def config(self) -> Any:
        """The library's object for config.json."""
        return self._config(self._folder)

    def model_class(self, config: Any) -> Any:
        """The class that the model was saved from, unless the recipe asks for another task."""
        return self._model_class(config, self._folder)

    @property
    def has_task(self) -> bool:
        """Whether the recipe says what the model is for."""
        return self._task is not None

    def class_of_fine_tune(self, base_class: Any, config: Any, adapters: Sequence[AdapterOutline]) -> Any:
        """The class that the recipe or an adapter names, by itself or by its task. None if none does."""
        if self._task:
            return base_class
        base_task = self._task_of_class(base_class.__name__, config)
        for adapter in reversed(adapters):
            if adapter.class_name:
                with suppress(WeightsmithError):
                    named = self._class_by_name(adapter.class_name, config, self._folder)
                    if isinstance(config, named.config_class):
                        return named
            task = ADAPTER_TASKS.get(adapter.task_type)
            if task is None:
                continue
            # peft has one word for all that generates, and another head is among the adapter's tensors.
            if TASKS[task].generates:
                is_other = base_task == "feature-extraction"
            else:
                is_other = task != base_task and (task == "feature-extraction" or bool(adapter.saved))
            return self.classes_by_task(config).get(task, base_class) if is_other else base_class
        return None

    def classes_by_task(self, config: Any) -> dict[str, Any]:
        """The library's class for each task that it has this architecture for."""
        classes = {}
        for task in TASKS:
            with suppress(WeightsmithError):
                classes[task] = self._class_for_task(task, config, self._folder)
        return classes

    def generation_config(self) -> Any:
        """The library's object for generation_config.json, or None if there is no such file."""
        if files.GENERATION_CONFIG not in self._file_names:
            return None
        return library.GenerationConfig.from_pretrained(self._folder)

    def load(self, weights: Weights | Sequence[Path], merge: "Merge | None" = None) -> Opened:
        """A float32 model with these weights, or with those that the library reads from a checkpoint's files.

        With `merge` it is the adapters' base: it is tied as before them, and needn't fit what they replace.
        """
        config = self.config()
        _refuse_quantized(config)
        if merge and merge.untied:
            set_tied(config, True)
        return self._load(weights, config, must_fit=merge is None)

    def load_dequantized(self, checkpoint: Sequence[Path], quantization: dict[str, Any]) -> Opened:
        """A model whose weights the library has dequantized. `quantization` is that of config.json."""
        config = self.config()
        # fp8 and compressed-tensors each have their own key for this.
        config.quantization_config = quantization | {"dequantize": True, "run_compressed": False}
        opened = self._load(checkpoint, config, must_fit=True)
        if opened.missing or opened.unexpected:
            raise CannotOpenError("transformers has no use for some of its tensors, or lacks some")
        return opened

    def without_weights(self, adapters: Sequence[AdapterOutline]) -> Any:
        """The model on the meta device, where it can be run for its shapes."""
        config = self.config()
        _refuse_quantized(config)
        model_class = self.model_class(config)
        model_class = self.class_of_fine_tune(model_class, config, adapters) or model_class
        with self.library_errors(f"making {model_class.__name__}"), torch.device("meta"):
            model = model_class(config).float().eval()
            model.config.return_dict = True
            model.set_attn_implementation("eager")
            if internals.has_switchable_experts(model):
                # The loop over the experts that tokens chose needs values.
                internals.set_experts_implementation(model, "batched_mm")
        return model

    def _load(self, weights: Weights | Sequence[Path], config: Any, must_fit: bool) -> Opened:
        model_class = self.model_class(config)
        arguments = {"config": config, "dtype": torch.float32, "must_fit": must_fit}
        # The plain attention is the one that every exporter can follow.
        if isinstance(weights, Weights):
            with self.library_errors(f"making {model_class.__name__}"):
                state = to_state_dict(weights)
                return self._from_pretrained(model_class, None, "eager", state_dict=state, **arguments)
        with tempfile.TemporaryDirectory() as folder:
            try:
                self._link(weights, Path(folder))
                return self._from_pretrained(model_class, Path(folder), "eager", **arguments)
            except MemoryError:
                raise
            except Exception as error:
                # Its text may hold paths, and this goes into the manifest.
                raise CannotOpenError(f"transformers failed opening it: {type(error).__name__}") from error

    def _link(self, checkpoint: Sequence[Path], folder: Path) -> None:
        """Make a model's folder of links. `checkpoint` is one file, or an index and its shards."""
        first, *shards = checkpoint
        is_safetensors = open_checkpoint(checkpoint[-1]).container == "safetensors"
        name = "model.safetensors" if is_safetensors else "pytorch_model.bin"
        links = {file.name: file for file in (*self._folder.iterdir(), *shards)}
        links[f"{name}.index.json" if shards else name] = first
        for link, file in links.items():
            link_for_reading(folder / link, file)

    def reopen(self, path: Path, dtype: str | None, attention: str | None) -> Opened:
        """Open a native artifact as its user would, and check that it has `dtype`."""
        model_class = self._model_class(self._config(path), path)
        variant = variant_in(checkpoint_files(path)[0].name)
        opened = self._from_pretrained(model_class, path, attention, variant=variant)
        dtypes = {str(parameter.dtype).removeprefix("torch.") for parameter in opened.module.parameters()}
        if dtype and dtype not in dtypes:
            raise CheckError(
                f"its weights are {dtype}, and transformers loads them as {listing(sorted(dtypes))}"
            )
        return opened

    def task_of(self, module: torch.nn.Module) -> str | None:
        """The recipe's task, or else the one that the model's class is for, if it is a known one."""
        return self._task or self._task_of_class(type(module).__name__, getattr(module, "config", None))

    @cached_property
    def tokenizer(self) -> Any:
        """The model's tokenizer, or None if its files are not there."""
        return self._new_tokenizer()

    def tokenizer_json(self) -> str | None:
        """The text of a tokenizer.json, or None unless the tokenizer is one of the `tokenizers` library."""
        # A new one, since a tokenizer remembers how it was last told to truncate.
        backend = getattr(self._new_tokenizer(), "backend_tokenizer", None)
        if backend is None:
            return None
        return str(backend.to_str(pretty=True))

    @cached_property
    def image_processor(self) -> Any:
        """The model's image processor, or None if its files are not there."""
        # From its module, since the package offers it only where torchvision is installed.
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        return self._processor(AutoImageProcessor)

    @cached_property
    def processor(self) -> Any:
        """What joins the model's texts with its pictures or sounds, or None if it has no such processor."""
        if not files.has_any(self._file_names, files.TOKENIZER_FILES):
            return None
        processor = self._processor(library.AutoProcessor)
        # Without one, the library gives the tokenizer.
        return processor if isinstance(processor, library.ProcessorMixin) else None

    def default_image_processor(self) -> Any:
        """The library's image processor for this architecture, with the patches that the model takes."""
        from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING

        config = self.config()
        tower = config.vision_config
        keys = {"patch_size": "patch_size", "temporal_patch_size": "temporal_patch_size"}
        keys["merge_size"] = "spatial_merge_size"
        sizes = {key: getattr(tower, name) for key, name in keys.items() if hasattr(tower, name)}
        classes: Any = IMAGE_PROCESSOR_MAPPING[type(config)]
        if hasattr(classes["pil"], "max_image_size"):
            sizes["max_image_size"] = {"longest_edge": tower.image_size}
        return classes["pil"](**sizes)

    def stated_image_size(self) -> tuple[int, int] | None:
        """The height and width that the image processor's file gives all images, if it says so plainly."""
        name = "preprocessor_config.json"
        if name not in self._file_names:
            return None
        settings = files.read_config(self._folder / name, name)
        crops = settings.get("do_center_crop", "crop_size" in settings)
        size = settings.get("crop_size" if crops else "size")
        if isinstance(size, dict) and size.get("height") and size.get("width"):
            return size["height"], size["width"]
        return None

    @cached_property
    def feature_extractor(self) -> Any:
        """The model's feature extractor for sound, or None if its files are not there."""
        return self._processor(library.AutoFeatureExtractor)

    def _new_tokenizer(self) -> Any:
        # Without its files, the library would make up a tokenizer that knows no word.
        if not files.has_any(self._file_names, files.TOKENIZER_FILES):
            return None
        with self.library_errors("reading the tokenizer"):
            try:
                return library.AutoTokenizer.from_pretrained(
                    self._folder, trust_remote_code=self._trust_remote_code
                )
            except ImportError:
                # Its own class needs another library, as SigLIP's does sentencepiece. This file doesn't.
                if "tokenizer.json" not in self._file_names:
                    raise
                return library.PreTrainedTokenizerFast.from_pretrained(self._folder)

    def _processor(self, auto_class: Any) -> Any:
        if not files.has_any(self._file_names, files.PROCESSOR_FILES):
            return None
        with self.library_errors("reading the processor"):
            return auto_class.from_pretrained(self._folder, trust_remote_code=self._trust_remote_code)

    def _config(self, folder: Path) -> Any:
        written = files.read_config(folder / files.CONFIG)
        model_type = written.get("model_type")
        if model_type not in library.CONFIG_MAPPING:
            if "auto_map" not in written:
                raise WeightsmithError(
                    f"transformers {library.__version__} has no architecture '{model_type}'. Upgrade it, or "
                    "leave out `kind` and write `model: {_target_: ...}` and `inputs` in the recipe."
                )
            if not self._trust_remote_code:
                raise WeightsmithError(
                    f"the architecture '{model_type}' is defined by Python files that come with the model. "
                    "Read them, and if you trust them write "
                    "`kind: {name: transformers, trust_remote_code: true}`."
                )
        with self.library_errors(f"reading {files.CONFIG}"):
            return library.AutoConfig.from_pretrained(folder, trust_remote_code=self._trust_remote_code)

    def _model_class(self, config: Any, folder: Path) -> Any:
        saved_name = config.architectures[0] if config.architectures else None
        if saved_name and self._task in (None, self._task_of_class(saved_name, config)):
            return self._class_by_name(saved_name, config, folder)
        try:
            return self._class_for_task(self._task or "feature-extraction", config, folder)
        except WeightsmithError:
            # Few models that see or hear have a class for text alone, but their own class runs without them.
            if not (saved_name and self._task and TASKS[self._task].generates and TASKS[self._task].is_text):
                raise
            saved_class = self._class_by_name(saved_name, config, folder)
            if not (config.sub_configs and saved_class.can_generate()):
                raise
            return saved_class

    def _class_by_name(self, name: str, config: Any, folder: Path) -> Any:
        for reference in self._remote_classes(config).values():
            if str(reference).endswith(f".{name}"):
                return self._import_remote_class(reference, folder)
        with self.library_errors(f"importing {name}"):
            model_class = getattr(library, name, None)
        if not (isinstance(model_class, type) and issubclass(model_class, library.PreTrainedModel)):
            raise WeightsmithError(
                f"transformers has no class {name}, which {files.CONFIG} names. {_BY_HAND}"
            )
        return model_class

    def _class_for_task(self, task: str, config: Any, folder: Path) -> Any:
        remote = self._remote_classes(config)
        for auto_class, table in TASKS[task].classes.items():
            if auto_class in remote:
                return self._import_remote_class(remote[auto_class], folder)
            if names := _classes_by_model_type(table).get(config.model_type):
                return getattr(library, names[0])
        raise WeightsmithError(
            f"kind.task: transformers has no '{config.model_type}' model for {task}. "
            "Leave task out, or write `model: {_target_: ...}` and `inputs` in the recipe."
        )

    def _task_of_class(self, name: str, config: Any) -> str | None:
        remote = self._remote_classes(config)
        for task_name, task in TASKS.items():
            for auto_class, table in task.classes.items():
                is_remote = remote.get(auto_class, "").endswith(f".{name}")
                if is_remote or any(name in names for names in _classes_by_model_type(table).values()):
                    return task_name
        return None

    def _remote_classes(self, config: Any) -> dict[str, str]:
        """The model's own code for each Auto class, as `module.Class`, if it may be run."""
        if not self._trust_remote_code:
            return {}
        return dict(getattr(config, "auto_map", None) or {})

    def _import_remote_class(self, reference: str, folder: Path) -> Any:
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        with self.library_errors(f"importing {reference}"):
            return get_class_from_dynamic_module(reference, folder)

    def _from_pretrained(
        self,
        model_class: Any,
        path: Path | None,
        attention: str | None,
        must_fit: bool = True,
        **arguments: Any,
    ) -> Opened:
        module, report = model_class.from_pretrained(
            path,
            attn_implementation=attention,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **arguments,
        )
        if must_fit:
            _refuse_shape_mismatches(report["mismatched_keys"])
        module.config.return_dict = True
        module.config.use_cache = False
        if internals.has_switchable_experts(module):
            module.register_forward_pre_hook(_choose_experts)
        unexpected = sorted(report["unexpected_keys"])
        if self._is_for_another_task(model_class):
            # The head of the task that it was trained for is left out on purpose.
            unexpected = in_base_model(module, unexpected)
        unexpected = [name for name in unexpected if not _is_part_of(name, (*_LEFTOVERS, _POOLER))]
        missing = _poison_missing_leftovers(module, sorted(report["missing_keys"]))
        return Opened(module, missing, unexpected)

    def _is_for_another_task(self, model_class: Any) -> bool:
        """Whether the recipe's task has chosen another class than the one that the model was saved from."""
        if not self._task:
            return False
        saved_names = self._config(self._folder).architectures
        return bool(saved_names) and model_class.__name__ not in saved_names

    def library_errors(self, doing: str) -> AbstractContextManager[None]:
        return library_errors("transformers", doing, self._folder)


def set_tied(config: Any, is_tied: bool) -> None:
    """Say in a configuration, and in that of its language model, whether the embeddings are tied."""
    for each in (config, config.get_text_config()):
        if hasattr(each, "tie_word_embeddings"):
            each.tie_word_embeddings = is_tied


def _refuse_quantized(config: Any) -> None:
    if getattr(config, "quantization_config", None):
        raise WeightsmithError(
            "the model's weights are quantized. Add `source.fold: [scales]` to get their plain values."
        )


def _classes_by_model_type(table: str) -> dict[str, tuple[str, ...]]:
    classes = {}
    for model_type, entry in internals.architecture_table(table).items():
        classes[model_type] = (entry,) if isinstance(entry, str) else entry
    return classes


def _refuse_shape_mismatches(mismatched: Iterable[tuple[str, torch.Size, torch.Size]]) -> None:
    phrases = [
        f"{name} is {list(saved)} in the checkpoint and {list(expected)} in the model"
        for name, saved, expected in sorted(mismatched)
    ]
    if phrases:
        raise WeightsmithError(
            f"the weights don't fit the model: {listing(phrases, 3)}. Check its {files.CONFIG}, "
            "whose values kind.config can replace."
        )


def in_base_model(module: Any, names: list[str]) -> list[str]:
    """The names that belong to the model's body, and not to a head."""
    prefix = f"{module.base_model_prefix}."
    parts = {name for name, _ in module.base_model.named_children()}
    return [name for name in names if name.removeprefix(prefix).partition(".")[0] in parts]


def _poison_missing_leftovers(module: Any, missing: list[str]) -> list[str]:
    """Set the missing tensors that no output should read to NaN, and return the other missing names.

    If an output reads one after all, the check sees that.
    """
    has_head = module.base_model is not module
    optional = _LEFTOVERS if has_head else (*_LEFTOVERS, _POOLER)
    needed = []
    for name in missing:
        if not _is_part_of(name, optional):
            needed.append(name)
            continue
        tensor = module.state_dict()[name]
        if tensor.is_floating_point():
            tensor.fill_(torch.nan)
    return needed


def _is_part_of(name: str, parts: Iterable[str]) -> bool:
    return any(part in name for part in parts)


def _choose_experts(module: Any, arguments: Any) -> None:
    """A hook that runs a mixture's experts batched while the model is exported, and in a loop otherwise.

    The loop over the experts that tokens chose can't be traced. The batched way takes far more memory.
    """
    is_traced = torch.jit.is_tracing() or torch.compiler.is_exporting()  # type: ignore[attr-defined, no-untyped-call]
    implementation = "batched_mm" if is_traced else "eager"
    internals.set_experts_implementation(module, implementation)
