"""`kind: lightning`: a LightningModule, made from its saved hyperparameters."""

from __future__ import annotations

import inspect
from argparse import Namespace
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightsmith.checkpoints.entries import inside, plain_entry, top_entries
from weightsmith.checkpoints.inert import Global, Inert
from weightsmith.checkpoints.tree import children
from weightsmith.errors import WeightsmithError, listing
from weightsmith.models.kinds.base import ModelKind, Opened, Recognized
from weightsmith.models.saved_arguments import Saved, as_json, with_saved_arguments
from weightsmith.schema.kind import KindOptions

if TYPE_CHECKING:
    from torch import nn

    from weightsmith.checkpoints.checkpoint import Checkpoint
    from weightsmith.tensors.weights import Weights

_VERSION = "pytorch-lightning_version"
_HYPERPARAMETERS = "hyper_parameters"
# A slim checkpoint has these, and whatever the module's own `on_save_checkpoint` added.
_KEPT = (_VERSION, _HYPERPARAMETERS, "hparams_name", "epoch", "global_step")
_TRAINING = (
    *("state_dict", "optimizer_states", "lr_schedulers", "loops", "callbacks", "hparams_type"),
    *("datamodule_hyper_parameters", "datamodule_hparams_name", "datamodule_hparams_type"),
    *("current_model_state", "averaging_state", "MixedPrecision", "MixedPrecisionPlugin"),
)
# Lightning's command line saves these among the arguments. A checkpoint never chooses what is run.
_NOT_ARGUMENTS = (
    "_instantiator",
    "_class_path",
    "_target_",
    "_args_",
    "_partial_",
    "_recursive_",
    "_convert_",
)


class _CodeError(WeightsmithError):
    """A saved value that only running the checkpoint's code could make."""


class LightningKind(ModelKind[KindOptions]):
    needs_model = True
    native_suffix = ".ckpt"

    @classmethod
    def recognize(cls, folder: Path | None, checkpoint: Checkpoint) -> Recognized | None:
        if not {_VERSION, "state_dict"} <= children(checkpoint.tree).keys():
            return None
        lines = (
            "# Fill in your LightningModule and its inputs. Its arguments come from the checkpoint.",
            "# model: {_target_: my_package.MyModule}",
            "# inputs: {x: {shape: [batch, 3, 224, 224]}}",
            "# dims: {batch: 2}",
        )
        return Recognized(source={"weights": "state_dict"}, lines=lines)

    def facts(self) -> dict[str, Any]:
        entries = {
            name: self._top[name] for name in ("hparams_name", *self._own_entries) if name in self._top
        }
        saved = {name: _described(node) for name, node in self._saved.items()}
        return {
            "the hyperparameters": [saved, as_json(self._written)],
            "the checkpoint's other entries": {name: _described(node) for name, node in entries.items()},
        }

    def copied_entries(self) -> Collection[str]:
        return _KEPT

    def arguments(self) -> dict[str, Any]:
        parameters = inspect.signature(self._class()).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        nodes = self._saved
        # `save_hyperparameters(config)` saves the config's entries, and the name of the argument apart.
        whole = self._top.get("hparams_name")
        if isinstance(whole, str) and whole in parameters and parameters[whole].kind.name != "VAR_KEYWORD":
            nodes = {whole: self._top.get(_HYPERPARAMETERS, {})}
        arguments, objects = self._written, []
        by_position = list(parameters)[: len(arguments.get("_args_", ()))]
        for name, node in nodes.items():
            if name not in (*arguments, *by_position) and (takes_any or name in parameters):
                try:
                    value = self._restored(node)
                    arguments[name] = value if isinstance(value, str | int | float | None) else Saved(value)
                except _CodeError as error:
                    objects.append(f"{name} ({error})")
        if objects:
            raise WeightsmithError(
                f"the checkpoint saves objects among its hyperparameters, and its code is never run: "
                f"{listing(objects)}. Write each under `model`: with a `_target_`, or as null if only "
                "training uses it."
            )
        return arguments

    def build(self) -> nn.Module:
        from weightsmith.models.targets import instantiate, user_code

        module: Any = instantiate(self.arguments(), "model")
        with user_code("model.configure_model()"):
            module.configure_model()
        return module  # type: ignore[no-any-return]

    def load(self, weights: Weights) -> Opened | None:
        if self._class().on_load_checkpoint.__qualname__.startswith("CheckpointHooks."):
            return None
        from weightsmith.models.loading import load_leniently
        from weightsmith.models.targets import user_code
        from weightsmith.models.torch_interop import from_state_dict

        module: Any = self.build()
        checkpoint = _for_torch(self._slim(), weights)
        with user_code("model.on_load_checkpoint()"):
            module.on_load_checkpoint(checkpoint)
        return Opened(module, *load_leniently(module, from_state_dict(checkpoint["state_dict"])))

    def write_native(self, weights: Weights, path: Path, threads: int | None) -> None:
        from weightsmith.checkpoints.writers.torch import write_torch

        slim = self._slim()
        if _is_plain(slim):
            write_torch(path, slim | {"state_dict": weights}, threads)
            return
        import torch

        # Given a path, torch would write its name into the file.
        with path.open("wb") as file:
            torch.save(_for_torch(slim, weights), file)

    def read_native(self, path: Path) -> Weights:
        from weightsmith.checkpoints.find import find_weights
        from weightsmith.checkpoints.open import open_checkpoint

        return find_weights(open_checkpoint(path), "state_dict")[1]

    def reopen(self, path: Path) -> Opened:
        from weightsmith.models.targets import instantiate

        load = self._class().load_from_checkpoint
        # The file can't hold objects, so its consumer passes them too.
        objects = {name: value for name, value in self._arguments_by_name().items() if _has_target(value)}
        keywords = instantiate({"_target_": "builtins.dict"} | objects, "model")
        if "weights_only" in inspect.signature(load).parameters:
            keywords["weights_only"] = _is_plain(self._slim())
        if self.spec.load.allow_missing or self.spec.load.allow_unexpected:
            module = load(path, map_location="cpu", strict=False, **keywords)
            held = self.read_native(path)
            return Opened(module, [name for name in module.state_dict() if name not in held])
        return Opened(load(path, map_location="cpu", **keywords))

    @property
    def _top(self) -> dict[str, Any]:
        return top_entries(self.source.open().checkpoint)

    @property
    def _saved(self) -> dict[str, Any]:
        saved = inside(self._top.get(_HYPERPARAMETERS))
        return {name: node for name, node in saved.items() if name not in _NOT_ARGUMENTS}

    @property
    def _written(self) -> dict[str, Any]:
        return dict(with_saved_arguments(self.spec.model, lambda: self.source.open().checkpoint))

    @property
    def _own_entries(self) -> list[str]:
        top = self._top
        others = (*_KEPT, *_TRAINING, self.source.open().place)
        return [name for name in top if name not in others] if _VERSION in top else []

    def _arguments_by_name(self) -> dict[str, Any]:
        written = self._written
        if written.get("_args_"):
            raise WeightsmithError(
                "model._args_: load_from_checkpoint passes arguments by name, so name them"
            )
        return {name: value for name, value in written.items() if name not in _NOT_ARGUMENTS}

    def _class(self) -> Any:
        from weightsmith.models.targets import locate

        assert self.spec.model is not None
        target = self.spec.model["_target_"]
        try:
            found = locate(target, "model")
        except WeightsmithError as error:
            name = getattr(error.__cause__, "name", None)
            if name in ("lightning", "pytorch_lightning"):
                raise WeightsmithError(f"{target} needs {name}. Run: pip install {name}") from error
            raise
        if not (isinstance(found, type) and hasattr(found, "load_from_checkpoint")):
            raise WeightsmithError(
                f"model: kind lightning needs a LightningModule's class, and {target} is none"
            )
        return found

    def _slim(self) -> dict[str, Any]:
        """All entries but the weights. What the recipe writes replaces what was saved."""
        top, written = self._top, self._arguments_by_name()
        slim = self._without_code({name: top[name] for name in (*_KEPT, *self._own_entries) if name in top})
        saved, whole = self._without_code(self._saved), slim.pop("hparams_name", "kwargs")
        if whole and whole != "kwargs":
            saved = self._without_code({whole: top.get(_HYPERPARAMETERS, {})})
        merged = {name: _unwrapped(value) for name, value in (saved | written).items()}
        objects = [name for name, value in written.items() if _has_target(value)]
        slim[_HYPERPARAMETERS] = {name: value for name, value in merged.items() if name not in objects}
        # Lightning refuses a file without a version, and has nothing to migrate in one of version 2.
        return {_VERSION: "2.0.0"} | slim

    def _without_code(self, nodes: Mapping[str, Any]) -> dict[str, Any]:
        kept = {}
        for name, node in nodes.items():
            with suppress(_CodeError):
                kept[name] = self._restored(node)
        return kept

    def _restored(self, node: Any) -> Any:
        plain_entry(node)  # This holds it to the limits on size and depth.
        return _restored(node, "_instantiator" in inside(self._top.get(_HYPERPARAMETERS)))


def _restored(node: Any, has_class_paths: bool, outer: tuple[int, ...] = ()) -> Any:
    """The value as the constructor got it, for the containers that settings are kept in."""
    if id(node) in outer:
        raise _CodeError("a cycle")

    def inner(item: Any) -> Any:
        return _restored(item, has_class_paths, (*outer, id(node)))

    if isinstance(node, Global):
        raise _CodeError(node.name)
    if isinstance(node, list | tuple):
        return type(node)(map(inner, node))
    if isinstance(node, dict):
        if has_class_paths and "class_path" in node:
            raise _CodeError(str(node["class_path"]))
        return {key: inner(item) for key, item in node.items()}
    if not isinstance(node, Inert):
        return node
    if node.kind.startswith("omegaconf."):
        from omegaconf import OmegaConf

        plain = plain_entry(node)
        return OmegaConf.create(plain) if isinstance(plain, dict | list) else plain
    if node.kind == "argparse.Namespace":
        return Namespace(**inner(node.attributes))
    if node.kind.endswith(".AttributeDict"):
        from omegaconf import OmegaConf

        # This also answers to both `config.width` and `config["width"]`.
        return OmegaConf.create(inner(node.items or {}), flags={"allow_objects": True})
    if node.kind.startswith("pathlib."):
        return Path(plain_entry(node))
    if node.kind.startswith(("numpy.", "torch.device", "torch.Size")):
        return plain_entry(node)
    raise _CodeError(node.kind)


def _described(node: Any) -> Any:
    return [getattr(node, "kind", ""), as_json(Saved(plain_entry(node)))]


def _items(value: Any) -> list[Any]:
    return list(
        value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    )


def _has_target(value: Any) -> bool:
    return (isinstance(value, dict) and "_target_" in value) or any(map(_has_target, _items(value)))


def _is_plain(value: Any) -> bool:
    is_object = isinstance(value, Namespace | Path) or type(value).__module__.startswith("omegaconf.")
    return not is_object and all(map(_is_plain, _items(value)))


def _unwrapped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _unwrapped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_unwrapped, value))
    return value.data if isinstance(value, Saved) else value


def _for_torch(entries: dict[str, Any], weights: Weights) -> dict[str, Any]:
    from weightsmith.models.torch_interop import to_state_dict, to_torch
    from weightsmith.tensors.tensor import Tensor

    converted = Saved(entries).converted(lambda x: to_torch(x).clone() if isinstance(x, Tensor) else x)
    return {**converted, "state_dict": to_state_dict(weights)}
