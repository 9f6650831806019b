"""`kind: timm`: a model that timm builds from the config.json beside its weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.models.kinds.base import ModelKind, Opened, Recognized
from weightsmith.models.kinds.transformers.files import CONFIG, config_bytes, read_config
from weightsmith.schema.base import doc
from weightsmith.schema.kind import FROM_KIND, KindOptions
from weightsmith.schema.model import GraphSpec, Input, ModelSpec, Output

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

    @classmethod
    def recognize(cls, folder: Path | None, checkpoint: Checkpoint) -> Recognized | None:
        if folder is None or not (folder / CONFIG).is_file():
            return None
        config = read_config(folder / CONFIG)
        # Older files have the entries of pretrained_cfg at their top level.
        if "architecture" in config and ("pretrained_cfg" in config or "crop_pct" in config):
            return Recognized()
        return None

    def file_patterns(self) -> tuple[str, ...]:
        return (CONFIG,)

    def config(self) -> dict[str, Any]:
        """The model's config.json, with the values of `kind.config`."""
        if CONFIG not in self.source.files:
            raise WeightsmithError(
                f"kind timm needs a {CONFIG}, and the checkpoint has none beside it. Name the model that it "
                "was trained from: `kind: {name: timm, files: hf://timm/NAME, config: {num_classes: N}}`."
            )
        config = read_config(self.source.files[CONFIG])
        overrides = self.options.config
        if "num_classes" in overrides and overrides["num_classes"] != config.get("num_classes"):
            config = {key: value for key, value in config.items() if key not in _LABELS}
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
        (self.folder / CONFIG).write_bytes(config_bytes(config))
        try:
            module: nn.Module = timm.create_model(f"local-dir:{self.folder}", pretrained=False)
        except (TypeError, ValueError, KeyError, AssertionError) as error:
            raise WeightsmithError(f"timm can't build the model from its {CONFIG}: {error!r}") from error
        return module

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

        path.mkdir(parents=True, exist_ok=True)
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

    def _data_config(self, module: nn.Module) -> dict[str, Any]:
        """How timm preprocesses an image for this model: its size, crop, mean and so on."""
        from timm.data import resolve_data_config

        config = self.config()
        pretrained_cfg = config.get("pretrained_cfg", config)
        # A model that timm made has the file's values, completed with timm's defaults.
        if self.makes_model and getattr(module, "pretrained_cfg", None):
            pretrained_cfg = module.pretrained_cfg
        return dict(resolve_data_config(pretrained_cfg=pretrained_cfg))
