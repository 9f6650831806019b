"""diffusers' ways to put a LoRA file on a model, and to fuse it.

A pipeline's `load_lora_weights` knows the layouts of other trainers. A model's own `load_lora_adapter` knows
only those of diffusers, and also takes a file that was saved from that model alone.
"""

import inspect
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import safetensors.torch
import torch
import transformers
from diffusers.loaders.lora_base import LoraBaseMixin
from diffusers.loaders.peft import PeftAdapterMixin
from peft.tuners.lora import LoraLayer

from weightsmith.checkpoints.find import find_weights
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.models.kinds.diffusers import internals
from weightsmith.models.kinds.diffusers.internals import StateWithHeader
from weightsmith.models.torch_interop import to_torch
from weightsmith.tracking.hooks.origins import busy

# What the adapter is called in peft's layers.
ADAPTER = "default"
_NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"


def read_state(file: Path) -> StateWithHeader:
    """The file's tensors, in the order in which diffusers would read them."""
    # The merged tensors are facts already. Tracking these reads would add the file's path to them.
    with busy:
        checkpoint = open_checkpoint(file)
        if checkpoint.container == "safetensors":
            return StateWithHeader(safetensors.torch.load_file(file), checkpoint.metadata)
        _, tensors = find_weights(checkpoint, "")
        return StateWithHeader({key: to_torch(tensor) for key, tensor in tensors.items()}, {})


def takes_lora_files(module: torch.nn.Module) -> bool:
    """Whether this is one of diffusers' models that LoRA layers can be put on, or a pipeline's module."""
    return isinstance(module, PeftAdapterMixin) or is_pipeline(module)


def is_pipeline(module: torch.nn.Module) -> bool:
    """Whether the module's children are the components of a pipeline."""
    return isinstance(getattr(module, "pipeline", None), diffusers.DiffusionPipeline)


def lora_layers(module: torch.nn.Module) -> dict[str, Any]:
    """The layers that peft has wrapped, by their names."""
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, LoraLayer)}


@dataclass(frozen=True)
class _PipelineLoader:
    """`load_lora_weights` of the module's own pipeline."""

    name: str

    def load(self, module: Any, state: StateWithHeader, **options: Any) -> None:
        with _on_this_thread():
            module.pipeline.load_lora_weights(state, adapter_name=ADAPTER, **options)


@dataclass(frozen=True)
class _ModelLoader:
    """`load_lora_adapter` of the module or of a component, for the keys that start with `prefix`."""

    component: str
    prefix: str | None

    @property
    def name(self) -> str:
        return f"{self.component}.load_lora_adapter(prefix={self.prefix!r})".removeprefix(".")

    def load(self, module: Any, state: StateWithHeader, **options: Any) -> None:
        model = module.get_submodule(self.component)
        model.load_lora_adapter(state, prefix=self.prefix, adapter_name=ADAPTER, **options)


@dataclass(frozen=True)
class _BorrowedLoader:
    """For a model by itself: `load_lora_weights` of a pipeline that has it as this component."""

    mixin: type
    component: str

    @property
    def name(self) -> str:
        return f"{self.mixin.__name__}.load_lora_weights"

    def load(self, module: Any, state: StateWithHeader, **options: Any) -> None:
        pipeline = self.mixin()
        vars(pipeline).update(dict.fromkeys(internals.lora_components(pipeline)))
        setattr(pipeline, self.component, module)
        pipeline.components = {self.component: module}
        pipeline.hf_device_map = None
        # The tensors for text encoders are then left over, and are refused as such.
        pipeline.load_lora_into_text_encoder = lambda *args, **kwargs: None
        pipeline.load_lora_weights(state, adapter_name=ADAPTER, **options)


Loader = _PipelineLoader | _ModelLoader | _BorrowedLoader


def loaders_for(module: Any, state: StateWithHeader) -> Iterator[Loader]:
    """The loaders that may take the file, in the order in which to try them."""
    if is_pipeline(module):
        if isinstance(module.pipeline, LoraBaseMixin):
            yield _PipelineLoader(f"{type(module.pipeline).__name__}.load_lora_weights")
        for name, component in module.named_children():
            yield from _own_loaders(component, name, state)
        return
    # A pipeline's loader comes first, since it also reads the `alpha` tensors.
    yield from _borrowed_loaders(type(module))
    yield from _own_loaders(module, "", state)


def load(module: Any, file: Path, loader_name: str, scale: float) -> None:
    """Put the file on the module with the loader of this name, without merging it."""
    state = read_state(file)
    with quietly():
        loader = next(each for each in loaders_for(module, state) if each.name == loader_name)
        # peft can't make a streamed model's layers on the meta device.
        loader.load(module, state, low_cpu_mem_usage=False)
    for layer in lora_layers(module).values():
        layer.set_scale(ADAPTER, scale)
    module.eval()


def is_of_one_component(loader: Loader) -> bool:
    """Whether the loader puts a file on one of a pipeline's components, which the file may not name."""
    return isinstance(loader, _ModelLoader) and bool(loader.component)


def fused(module: torch.nn.Module) -> torch.nn.Module:
    """Merge the LoRA layers with diffusers' `fuse_lora`, and take them off."""
    models: dict[str, Any] = {"": module}
    if is_pipeline(module):
        models = {name: component for name, component in module.named_children() if lora_layers(component)}
    pipeline = getattr(module, "pipeline", None)
    by_pipeline = []
    if isinstance(pipeline, LoraBaseMixin):
        by_pipeline = [name for name in internals.lora_components(pipeline) if name in models]
        # Its default leaves out the text encoders of some pipelines.
        if by_pipeline:
            pipeline.fuse_lora(components=by_pipeline)
    for name, model in models.items():
        if name not in by_pipeline:
            model.fuse_lora()
        internals.remove_lora_layers(model)
    return module


@contextmanager
def quietly() -> Iterator[None]:
    """What the libraries would log about a loader that won't do, or about lost keys, is for us to say."""
    logs = (diffusers.utils.logging, transformers.utils.logging)
    levels = [log.get_verbosity() for log in logs]
    try:
        for log in logs:
            log.set_verbosity(log.CRITICAL)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for log, level in zip(logs, levels, strict=True):
            log.set_verbosity(level)


@contextmanager
def _on_this_thread() -> Iterator[None]:
    """transformers loads a text encoder's layers on other threads, where no tensor can be followed."""
    before = os.environ.get(_NO_THREADS)
    os.environ[_NO_THREADS] = "1"
    try:
        yield
    finally:
        del os.environ[_NO_THREADS]
        if before is not None:
            os.environ[_NO_THREADS] = before


def _own_loaders(model: torch.nn.Module, component: str, state: StateWithHeader) -> Iterator[Loader]:
    """The model's own loader, if the file's keys start with the names of its children, or with one word."""
    if not isinstance(model, PeftAdapterMixin):
        return
    starts = {key.partition(".")[0] for key in state}
    if starts <= dict(model.named_children()).keys():
        yield _ModelLoader(component, None)
    elif len(starts) == 1 and component in ("", *starts):
        yield _ModelLoader(component, starts.pop())


def _borrowed_loaders(model_class: type) -> list[Loader]:
    """The loaders of the pipelines whose constructors take a model of this class."""
    own = next(
        (each for each in model_class.__mro__ if each.__module__.startswith("diffusers.")), model_class
    )
    loaders: dict[type, Loader] = {}
    for pipeline_class in _pipelines_with_loaders():
        mixin = next(
            each for each in pipeline_class.__mro__ if each.__module__.startswith("diffusers.loaders.lora")
        )
        parameters = inspect.signature(pipeline_class).parameters
        for name in internals.lora_components(pipeline_class):
            if name in parameters and own.__name__ in re.findall(r"\w+", str(parameters[name].annotation)):
                loaders.setdefault(mixin, _BorrowedLoader(mixin, name))
    return sorted(loaders.values(), key=lambda loader: loader.name)


def _pipelines_with_loaders() -> Iterator[type]:
    for name in sorted(dir(diffusers)):
        if not name.endswith("Pipeline"):
            continue
        try:
            pipeline_class = getattr(diffusers, name)
        except (ImportError, RuntimeError):
            # It needs a library that is missing, or too old.
            continue
        if isinstance(pipeline_class, type) and issubclass(pipeline_class, LoraBaseMixin):
            yield pipeline_class
