"""`kind: lightning`: a LightningModule, made from its saved hyperparameters."""

from __future__ import annotations

import inspect
from argparse import Namespace
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightsmith.checkpoints.entries import inside, plain_entry, top_entries
from weightsmith.checkpoints.plain import is_omegaconf, to_plain
from weightsmith.checkpoints.references import MISSING, ConfigNode, Unresolved, escaped
from weightsmith.checkpoints.tree import Global, Inert, children
from weightsmith.errors import WeightsmithError, listing
from weightsmith.models.kinds.base import ModelKind, Opened, Recognized
from weightsmith.models.saved_arguments import (
    NOT_ARGUMENTS,
    SavedValue,
    as_json,
    saved_value,
    with_saved_arguments,
)
from weightsmith.schema.kind import KindOptions

if TYPE_CHECKING:
    from torch import nn

    from weightsmith.checkpoints.checkpoint import Checkpoint
    from weightsmith.tensors.weights import Weights

_VERSION = "pytorch-lightning_version"
_HYPERPARAMETERS = "hyper_parameters"
# A slim checkpoint is the native artifact. It has these, and what the module's `on_save_checkpoint` added.
_KEPT = (_VERSION, _HYPERPARAMETERS, "hparams_name", "epoch", "global_step")
# Lightning's own entries that a slim checkpoint does not copy.
_TRAINING = (
    *("state_dict", "optimizer_states", "lr_schedulers", "loops", "callbacks", "hparams_type"),
    *("datamodule_hyper_parameters", "datamodule_hparams_name", "datamodule_hparams_type"),
    *("current_model_state", "averaging_state", "MixedPrecision", "MixedPrecisionPlugin"),
)
# Stands for a value in a config that can't be resolved. OmegaConf raises, with its key, if it is ever read.
_NOT_RESOLVED = "${not_resolved_so_write_its_value_in_the_recipe}"


class _CodeError(WeightsmithError):
    """A saved value that only running the checkpoint's code could make."""


class LightningKind(ModelKind[KindOptions]):
    """The recipe names the class, and the checkpoint supplies the arguments that the recipe leaves out."""

    needs_model = True
    native_suffix = ".ckpt"
    # `load_from_checkpoint` wants every name of a tie, and only the module knows them. DeepSpeed stores one.
    native_needs_library = True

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
        entries = self._entries()
        saved = {name: _fact(node) for name, node in self._saved_arguments().items()}
        others = [name for name in ("hparams_name", *self._custom_entry_names()) if name in entries]
        return {
            "the hyperparameters": [saved, as_json(self._written_arguments())],
            "the checkpoint's other entries": {name: _fact(entries[name]) for name in others},
        }

    def copied_entries(self) -> Collection[str]:
        return _KEPT

    def arguments(self) -> dict[str, Any]:
        parameters = inspect.signature(self._module_class()).parameters
        takes_kwargs = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values())
        saved = self._saved_for(parameters)
        arguments = self._written_arguments()
        by_position = list(parameters)[: len(arguments.get("_args_", ()))]
        objects = []
        for name, node in saved.items():
            is_written = name in arguments or name in by_position
            is_accepted = takes_kwargs or name in parameters
            if is_written or not is_accepted:
                continue
            try:
                arguments[name] = saved_value(self._restore(node))
            except _CodeError as error:
                objects.append(f"{name} ({error})")
            except Unresolved as error:
                raise WeightsmithError(
                    f"model.{name}: in the checkpoint, {error}. Write its value under `model`."
                ) from None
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
        """Load through the module's `on_load_checkpoint`, if it has replaced Lightning's empty one."""
        if self._module_class().on_load_checkpoint.__qualname__.startswith("CheckpointHooks."):
            return None
        from weightsmith.models.loading import load_leniently
        from weightsmith.models.targets import user_code
        from weightsmith.models.torch_interop import from_state_dict

        module: Any = self.build()
        checkpoint = _torch_checkpoint(self._slim_entries(), weights)
        with user_code("model.on_load_checkpoint()"):
            module.on_load_checkpoint(checkpoint)
        return Opened(module, *load_leniently(module, from_state_dict(checkpoint["state_dict"])))

    def write_native(self, weights: Weights, path: Path, threads: int | None) -> None:
        from weightsmith.checkpoints.writers.torch import write_torch

        slim = self._slim_entries()
        if _is_plain(slim):
            write_torch(path, slim | {"state_dict": weights}, threads)
            return
        import torch

        # Given a path, torch would write its name into the file.
        with path.open("wb") as file:
            torch.save(_torch_checkpoint(slim, weights), file)

    def read_native(self, path: Path) -> Weights:
        from weightsmith.checkpoints.find import find_weights
        from weightsmith.checkpoints.open import open_checkpoint

        return find_weights(open_checkpoint(path), "state_dict")[1]

    def reopen(self, path: Path) -> Opened:
        load = self._module_class().load_from_checkpoint
        # The file can't hold objects, so its consumer passes them too.
        objects = {name: value for name, value in self._written_keywords().items() if _has_target(value)}
        keywords = self._as_passed(objects)
        if "weights_only" in inspect.signature(load).parameters:
            keywords["weights_only"] = _is_plain(self._slim_entries())
        if self.spec.load.allow_missing or self.spec.load.allow_unexpected:
            module = load(path, map_location="cpu", strict=False, **keywords)
            weights = self.read_native(path)
            return Opened(module, [name for name in module.state_dict() if name not in weights])
        return Opened(load(path, map_location="cpu", **keywords))

    def _entries(self) -> dict[str, Any]:
        """The checkpoint's top-level entries."""
        return top_entries(self.source.open().checkpoint)

    def _custom_entry_names(self) -> list[str]:
        """The entries that the module's own `on_save_checkpoint` added."""
        entries = self._entries()
        if _VERSION not in entries:
            return []
        standard = (*_KEPT, *_TRAINING, self.source.open().place)
        return [name for name in entries if name not in standard]

    def _saved_arguments(self) -> dict[str, Any]:
        """The checkpoint's hyperparameters, as nodes of its tree."""
        saved = inside(self._entries().get(_HYPERPARAMETERS))
        return {name: node for name, node in saved.items() if name not in NOT_ARGUMENTS}

    def _saved_for(self, parameters: Mapping[str, Parameter]) -> dict[str, Any]:
        """As `_saved_arguments`, but as one argument if the constructor took them as one."""
        entries = self._entries()
        # `save_hyperparameters(config)` saves the config's entries, and the name of the argument apart.
        name = entries.get("hparams_name")
        if (
            isinstance(name, str)
            and name in parameters
            and parameters[name].kind is not Parameter.VAR_KEYWORD
        ):
            return {name: entries.get(_HYPERPARAMETERS, {})}
        return self._saved_arguments()

    def _written_arguments(self) -> dict[str, Any]:
        """A copy of the recipe's `model`, with each `_checkpoint_` replaced."""
        return dict(with_saved_arguments(self.spec.model, lambda: self.source.open().checkpoint))

    def _written_keywords(self) -> dict[str, Any]:
        """The recipe's arguments as `load_from_checkpoint` takes them."""
        written = self._written_arguments()
        if written.get("_args_"):
            raise WeightsmithError(
                "model._args_: load_from_checkpoint passes arguments by name, so name them"
            )
        return {name: value for name, value in written.items() if name not in NOT_ARGUMENTS}

    def _as_passed(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """Some of the recipe's arguments, as the constructor gets them."""
        from weightsmith.models.targets import instantiate

        written = self._written_arguments()
        modes = {name: written[name] for name in ("_recursive_", "_convert_") if name in written}
        return dict(instantiate({"_target_": "builtins.dict"} | modes | keywords, "model"))

    def _module_class(self) -> Any:
        from weightsmith.models.cpu_only import cpu_only
        from weightsmith.models.targets import locate

        assert self.spec.model is not None
        target = self.spec.model["_target_"]
        try:
            with cpu_only():
                module_class = locate(target, "model")
        except WeightsmithError as error:
            # The cause may be an ImportError, which names the module.
            name = getattr(error.__cause__, "name", None)
            if name in ("lightning", "pytorch_lightning"):
                raise WeightsmithError(f"{target} needs {name}. Run: pip install {name}") from error
            raise
        if not (isinstance(module_class, type) and hasattr(module_class, "load_from_checkpoint")):
            raise WeightsmithError(
                f"model: kind lightning needs a LightningModule's class, and {target} is none"
            )
        return module_class

    def _slim_entries(self) -> dict[str, Any]:
        """A slim checkpoint's entries but the weights. What the recipe writes replaces what was saved."""
        entries = self._entries()
        written = self._written_keywords()
        names = (*_KEPT, *self._custom_entry_names())
        slim = self._restore_data({name: entries[name] for name in names if name in entries})
        # If the constructor took the hyperparameters as one argument, they are saved under its name.
        config_name = slim.pop("hparams_name", None)
        if config_name and config_name != "kwargs":
            saved = self._restore_data({config_name: entries.get(_HYPERPARAMETERS, {})})
        else:
            saved = self._restore_data(self._saved_arguments())
        objects = [name for name, value in written.items() if _has_target(value)]
        if self._written_arguments().get("_convert_") == "none":
            written |= self._as_passed({name: written[name] for name in written if name not in objects})
        slim[_HYPERPARAMETERS] = {
            name: _unwrapped(value) for name, value in (saved | written).items() if name not in objects
        }
        # Lightning refuses a file without a version, and has nothing to migrate in one of version 2.
        return {_VERSION: "2.0.0"} | slim

    def _restore_data(self, nodes: Mapping[str, Any]) -> dict[str, Any]:
        """The nodes' values, apart from those that only the checkpoint's code could make."""
        values = {}
        for name, node in nodes.items():
            with suppress(_CodeError, Unresolved):
                values[name] = self._restore(node)
        return values

    def _restore(self, node: Any) -> Any:
        # This raises if the node is beyond the limits on size and depth.
        to_plain(node, str)
        # Lightning's command line saves this key, and an object as a dict with a `class_path`.
        has_class_paths = "_instantiator" in inside(self._entries().get(_HYPERPARAMETERS))
        return _restore_node(node, has_class_paths)


def _restore_node(node: Any, has_class_paths: bool, ancestors: tuple[int, ...] = ()) -> Any:
    """The value as the constructor got it, for the containers that settings are kept in.

    Raises _CodeError for any other object.
    """
    if id(node) in ancestors:
        raise _CodeError("a cycle")

    def restore(child: Any) -> Any:
        return _restore_node(child, has_class_paths, (*ancestors, id(node)))

    if is_omegaconf(node) or isinstance(node, ConfigNode):
        return _restore_config(node)
    if isinstance(node, Global):
        raise _CodeError(node.name)
    if isinstance(node, list | tuple):
        return type(node)(map(restore, node))
    if isinstance(node, dict):
        if has_class_paths and "class_path" in node:
            raise _CodeError(str(node["class_path"]))
        return {key: restore(item) for key, item in node.items()}
    if isinstance(node, Inert):
        return _restore_object(node, restore)
    return node


def _restore_config(node: Any) -> Any:
    """One of OmegaConf's containers, or a value in one, with its references resolved where they can be."""
    from omegaconf import OmegaConf

    def with_stand_ins(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: with_stand_ins(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(with_stand_ins, value))
        if not isinstance(value, Unresolved):
            return escaped(value)
        return MISSING if value.node.value == MISSING else _NOT_RESOLVED

    plain = to_plain(node, lambda error: error)
    if isinstance(plain, Unresolved):
        raise plain
    if isinstance(plain, dict | list):
        return OmegaConf.create(with_stand_ins(plain))
    return plain


def _restore_object(node: Inert, restore: Callable[[Any], Any]) -> Any:
    """A pickled object of one of the types that hold settings. `restore` makes what is inside it."""
    if node.kind == "argparse.Namespace":
        return Namespace(**restore(node.attributes))
    if node.kind.endswith(".AttributeDict"):
        from omegaconf import OmegaConf

        # Like an AttributeDict, this answers to both `config.width` and `config["width"]`.
        return OmegaConf.create(restore(node.items or {}), flags={"allow_objects": True})
    if node.kind.startswith("pathlib."):
        return Path(plain_entry(node))
    if node.kind.startswith(("numpy.", "torch.device", "torch.Size")):
        return plain_entry(node)
    raise _CodeError(node.kind)


def _fact(node: Any) -> Any:
    """A node's class, if it is an object, and its contents, as JSON data."""
    return [getattr(node, "kind", ""), as_json(SavedValue(to_plain(node, str)))]


def _contained(value: Any) -> list[Any]:
    """The values in a dict, list or tuple. Anything else has none."""
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    return []


def _has_target(value: Any) -> bool:
    if isinstance(value, dict) and "_target_" in value:
        return True
    return any(map(_has_target, _contained(value)))


def _is_plain(value: Any) -> bool:
    """Whether it holds no object that `torch.load` refuses with `weights_only`."""
    if isinstance(value, Namespace | Path) or type(value).__module__.startswith("omegaconf."):
        return False
    return all(map(_is_plain, _contained(value)))


def _unwrapped(value: Any) -> Any:
    """The value with each `SavedValue` in it replaced by its data."""
    if isinstance(value, dict):
        return {key: _unwrapped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_unwrapped, value))
    if isinstance(value, SavedValue):
        return value.data
    return value


def _torch_checkpoint(entries: dict[str, Any], weights: Weights) -> dict[str, Any]:
    """The entries and the weights as one dict, with torch's tensors in place of ours."""
    from weightsmith.models.targets import tensor_to_torch
    from weightsmith.models.torch_interop import to_state_dict

    return {**SavedValue(entries).converted(tensor_to_torch), "state_dict": to_state_dict(weights)}
