"""`kind: timm`: a model that timm builds from its config.json, or from the arguments that train.py saved."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from weightsmith.checkpoints.entries import top_entries
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.models.kinds.base import CannotOpenError, ModelKind, Opened, Recognized, copy_files
from weightsmith.models.kinds.side_files import SIDE_FILES, convert_card
from weightsmith.models.kinds.timm_training import (
    PRETRAINED_BN_EPS,
    registered_config,
    trained_config,
    training_arguments,
)
from weightsmith.models.kinds.transformers.files import CONFIG, config_bytes, read_config
from weightsmith.schema.base import doc
from weightsmith.schema.kind import FROM_KIND, KindOptions
from weightsmith.schema.model import GraphSpec, Input, ModelSpec, Output
from weightsmith.storage.libraries import library_version
from weightsmith.tracking.hooks.origins import busy

if TYPE_CHECKING:
    from torch import nn

    from weightsmith.checkpoints.checkpoint import Checkpoint
    from weightsmith.models.kinds.base import Batches
    from weightsmith.tensors.weights import Weights

_INPUT = "pixel_values"
_WEIGHTS = "model.safetensors"
# The entries of config.json that name the classes.
_LABELS = ("label_names", "label_descriptions", "labels")


class TimmOptions(KindOptions, frozen=True, kw_only=True):
    """The keys of `kind: {name: timm}`."""

    config: Annotated[dict[str, Any], doc("Values that replace those in config.json.")] = {}  # noqa: RUF012


class TimmKind(ModelKind[TimmOptions]):
    """A timm model. Its native artifact is a folder that `timm.create_model("local-dir:...")` opens."""

    options_type = TimmOptions
    libraries = ("timm", "torchvision")
    native_suffix = ""
    # A training checkpoint's config.json starts from timm's own for that architecture.
    native_needs_library = True
    # Unlike transformers', timm's loader wants a tied tensor under each of its names.
    load_ties_tensors = False

    @classmethod
    def recognize(cls, folder: Path | None, checkpoint: Checkpoint) -> Recognized | None:
        if arguments := training_arguments(checkpoint):
            return _recognize_training(checkpoint, arguments)
        if folder is None or not (folder / CONFIG).is_file():
            return None
        config = read_config(folder / CONFIG)
        # Older files have the entries of pretrained_cfg at their top level.
        if "architecture" in config and ("pretrained_cfg" in config or "crop_pct" in config):
            return Recognized()
        return None

    def file_patterns(self) -> tuple[str, ...]:
        return (CONFIG, SIDE_FILES)

    def facts(self) -> dict[str, Any]:
        if arguments := self._training_arguments:
            return {"the training arguments": arguments}
        return {}

    def config(self) -> dict[str, Any]:
        """The model's config.json, with the values of `kind.config`."""
        config = dict(self._source_config)
        overrides = self.options.config
        if "num_classes" in overrides and overrides["num_classes"] != config.get("num_classes"):
            config = {key: value for key, value in config.items() if key not in _LABELS}
            # Newer files have the number twice.
            if "num_classes" in (config.get("model_args") or {}):
                config["model_args"] = config["model_args"] | {"num_classes": overrides["num_classes"]}
        for key, value in overrides.items():
            if key in ("pretrained_cfg", "model_args") and isinstance(value, dict):
                config[key] = (config.get(key) or {}) | value
            else:
                config[key] = value
        if not isinstance(config.get("architecture"), str):
            raise WeightsmithError(f"the model's {CONFIG} names no `architecture`, so it is not timm's")
        return config

    def build(self) -> nn.Module:
        import timm

        config = self.config()
        if not timm.is_model(config["architecture"]):
            raise WeightsmithError(
                f"timm {timm.__version__} has no architecture '{config['architecture']}'. "
                "Upgrade timm, or write `model: {_target_: ...}` in the recipe."
            )
        arguments = {}
        eps = PRETRAINED_BN_EPS.get(config["architecture"])
        if eps and "bn_eps" not in (config.get("model_args") or {}):
            arguments["bn_eps"] = eps[1]
        try:
            module: nn.Module = timm.create_model(self._model_name(), pretrained=False, **arguments)
        except (TypeError, ValueError, KeyError, AssertionError) as error:
            raise WeightsmithError(f"timm can't build the model from its {CONFIG}: {error!r}") from error
        return module

    def open_source(self) -> Opened | None:
        """What timm makes of the file as pretrained weights, which it may rename or reshape as it loads."""
        import timm

        checkpoint = self.source.open().checkpoint
        # Older versions would run a pickle's code.
        weights_only = inspect.signature(timm.models.load_state_dict).parameters.get("weights_only")
        containers = ["safetensors"]
        if weights_only and weights_only.default is True:
            containers.append("torch")
        if checkpoint.container not in containers or checkpoint.member:
            return None
        try:
            # The source's tensors are facts already. Tracking this read would add the file's path to them.
            with busy:
                opened = self._as_pretrained(file=str(checkpoint.files[0]))
        except MemoryError:
            raise
        except Exception as error:
            # Strict loading of the weights as we read them either works, or says what doesn't fit.
            raise CannotOpenError(f"timm failed opening it: {type(error).__name__}") from error
        # timm would leave a head of another size random, and say so only in its log.
        if opened.missing or opened.unexpected:
            raise CannotOpenError("timm doesn't load all of it as pretrained weights")
        return opened

    def load(self, weights: Weights) -> Opened | None:
        """Weights that don't fit as they are go through timm's loader, and so its architecture's filter.

        That drops, renames and resizes the tensors of older versions. If it doesn't help, None leaves it to
        strict loading to say what is wrong.
        """
        from timm.models import clean_state_dict

        from weightsmith.models.loading import load_strictly
        from weightsmith.models.torch_interop import to_torch

        module = self.build()
        misfits = _misfits(module, weights)
        if not misfits:
            load_strictly(module, weights, self.spec.load)
            return Opened(module)
        del module
        state = clean_state_dict({name: to_torch(tensor) for name, tensor in weights.items()})
        try:
            opened = self._as_pretrained(state_dict=state)
        except MemoryError:
            raise
        except Exception:
            # A filter takes the architecture's tensors for granted, and fails in any way without them.
            return None
        if len(opened.missing) + len(opened.unexpected) >= len(misfits):
            return None
        return opened

    def signature(self, module: nn.Module) -> GraphSpec:
        shape = ("batch", *self._data_config(module)["input_size"])
        # With no classes, a timm model has no head. The recipe's own model may not say how many it has.
        output = "logits" if getattr(module, "num_classes", 1) else "features"
        return GraphSpec(
            inputs={_INPUT: Input(shape, data=FROM_KIND)},
            dims={"batch": (2, 1, 3)},
            outputs={output: Output()},
        )

    def batches(self, module: Callable[[], nn.Module], graph: ModelSpec) -> Batches:
        from timm.data import create_transform

        from weightsmith.models.kinds.samples import ImageBatches

        config = self._data_config(module())

        def preprocess(image: Any, size: tuple[int, int]) -> Any:
            channels = config["input_size"][0]
            transform = create_transform(**config | {"input_size": (channels, *size)})
            return transform(image)

        return ImageBatches(_INPUT, self.spec.samples, self.source.root, preprocess)

    def class_names(self, module: nn.Module) -> Mapping[str, int]:
        names = self.config().get("label_names") or ()
        if not isinstance(names, dict):
            names = dict(enumerate(names))
        return {str(name): int(index) for index, name in names.items()}

    def write_native(self, weights: Weights, path: Path, threads: int | None) -> None:
        from weightsmith.checkpoints.writers.safetensors import write_safetensors

        copy_files(self.source.files, path)
        convert_card(path, self.spec)
        (path / CONFIG).write_bytes(config_bytes(self.config()))
        write_safetensors(path / _WEIGHTS, weights, {"format": "pt"}, threads)

    def read_native(self, path: Path) -> Weights:
        return super().read_native(path / _WEIGHTS)

    def reopen(self, path: Path) -> Opened:
        self.require_libraries()
        import timm

        # The outputs wouldn't show a wrong mean or crop.
        if read_config(path / CONFIG) != self.config():
            raise CheckError(f"its {CONFIG} is not the source's")
        return Opened(timm.create_model(f"local-dir:{path}", pretrained=True))

    @cached_property
    def _training_arguments(self) -> dict[str, Any] | None:
        return training_arguments(self.source.open().checkpoint)

    @cached_property
    def _source_config(self) -> dict[str, Any]:
        """The config.json among the kind's files, or timm's own, with what a training run has changed."""
        config = read_config(self.source.files[CONFIG]) if CONFIG in self.source.files else None
        arguments = self._training_arguments
        if arguments:
            self.require_libraries()
            if not (config and "architecture" in config):
                config = registered_config(arguments["model"])
            if config:
                return _with_training(config, arguments, self.source.open().weights)
        if config is None:
            cause = "the checkpoint has none beside it"
            if arguments:
                cause = f"this version of timm has none for the checkpoint's {arguments['model']!r}"
            raise WeightsmithError(
                f"kind timm needs a {CONFIG}, and {cause}. Name the model that it was trained from: "
                "`kind: {name: timm, files: hf://timm/NAME, config: {num_classes: N}}`."
            )
        return config

    def _model_name(self) -> str:
        """What `create_model` knows the model by: a folder with its config.json."""
        (self.folder / CONFIG).write_bytes(config_bytes(self.config()))
        return f"local-dir:{self.folder}"

    def _as_pretrained(self, file: str | None = None, state_dict: dict[str, Any] | None = None) -> Opened:
        """The model as timm's loader makes it of a file or a state dict, with the names that didn't fit."""
        import timm

        # Without all of these, timm would go on to whatever weights config.json names.
        overlay: dict[str, Any] = dict.fromkeys(("source", "url", "hf_hub_id"))
        overlay |= {"file": file, "state_dict": state_dict, "custom_load": False}
        with _collecting_misfits() as (missing, unexpected):
            module = timm.create_model(self._model_name(), pretrained=True, pretrained_cfg_overlay=overlay)
        # The model would keep this copy of its weights.
        module.pretrained_cfg.pop("state_dict", None)
        return Opened(module, missing, unexpected)

    def _data_config(self, module: nn.Module) -> dict[str, Any]:
        """How timm preprocesses an image for this model: its size, crop, mean and so on."""
        from timm.data import resolve_data_config

        config = self.config()
        pretrained_cfg = config.get("pretrained_cfg", config)
        # A model that timm made has the file's values, completed with timm's defaults.
        if self.makes_model and getattr(module, "pretrained_cfg", None):
            pretrained_cfg = module.pretrained_cfg
        return dict(resolve_data_config(pretrained_cfg=pretrained_cfg))


def _recognize_training(checkpoint: Checkpoint, arguments: dict[str, Any]) -> Recognized | None:
    """The recipe for a checkpoint of train.py, unless timm can't make its model, as for a fork's own."""
    origin, _, name = arguments["model"].partition(":")
    options: dict[str, Any] = {}
    if arguments.get("split_bn"):
        return None
    if origin in ("hf-hub", "hf_hub"):
        options["files"] = [f"hf://{name}"]
    elif origin == "local-dir" and os.path.isfile(os.path.join(name, CONFIG)):
        options["files"] = [Path(name)]
    elif library_version("timm") and not registered_config(arguments["model"]):
        return None
    if not top_entries(checkpoint).get("state_dict_ema"):
        return Recognized(options, {"weights": "state_dict"})
    line = "# timm loads the averaged weights too. For the raw ones, set source.weights to state_dict."
    return Recognized(options, {"weights": "state_dict_ema"}, lines=(line,))


def _with_training(config: dict[str, Any], arguments: dict[str, Any], weights: Weights) -> dict[str, Any]:
    try:
        return trained_config(config, arguments, weights)
    except (TypeError, ValueError, LookupError, AttributeError, AssertionError) as error:
        raise WeightsmithError(
            f"timm can't use the checkpoint's `args`: {error!r}. Convert the weights to a file of their own, "
            f"and name the folder of their {CONFIG} in kind.files."
        ) from error


def _misfits(module: nn.Module, weights: Weights) -> set[str]:
    """The names that only the model or only the weights have, or that they have in different shapes."""
    from weightsmith.models.loading import without_wrappers

    in_model = {(name, tuple(tensor.shape)) for name, tensor in module.state_dict().items()}
    stored = {(without_wrappers(name), tuple(tensor.shape)) for name, tensor in weights.items()}
    return {name for name, _ in in_model ^ stored}


@contextmanager
def _collecting_misfits() -> Iterator[tuple[list[str], list[str]]]:
    """For the models that are made in the block, `load_state_dict` lists what is missing and unexpected.

    It raises for neither, and it makes no difference whether timm loads that architecture strictly.
    """
    from torch.nn.modules.module import register_module_module_registration_hook

    missing: list[str] = []
    unexpected: list[str] = []
    loads = 0
    watched = set()
    with ExitStack() as hooks:

        def watch(parent: Any, *_: Any) -> None:
            if parent not in watched:
                watched.add(parent)
                hooks.enter_context(parent.register_load_state_dict_post_hook(collect))

        def collect(_: nn.Module, result: Any) -> None:
            nonlocal loads
            loads += 1
            missing.extend(result.missing_keys)
            unexpected.extend(result.unexpected_keys)
            result.missing_keys.clear()
            result.unexpected_keys.clear()

        hooks.enter_context(register_module_module_registration_hook(watch))
        yield missing, unexpected
    if not loads:
        raise CannotOpenError("timm has loaded no weights")
