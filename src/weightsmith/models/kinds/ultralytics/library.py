"""The calls into Ultralytics: building a model with its transforms, and running it as an export does."""

import copy
import enum
import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from ultralytics.nn import tasks

from weightsmith.errors import WeightsmithError
from weightsmith.models.kinds.ultralytics.description import Description
from weightsmith.models.kinds.ultralytics.transforms import SavedDtype, SavedObject, SavedTensor

# A layer of torch.nn with plain arguments, such as `nn.LeakyReLU(0.1)`.
_ACTIVATION = re.compile(r"(torch\.)?nn\.[A-Z]\w*\([\w\s.,=+-]*\)", re.ASCII)
# An attribute of the head, which `fixed_anchors` sets.
_HAS_ANCHORS = "weightsmith_has_anchors"


def build(description: Description) -> Any:
    """A new model as described, without its weights."""
    yaml = _safe_yaml(description.yaml)
    channels = yaml.get("channels", yaml.get("ch", 3))
    # A classifier's last layer is resized for the data, and its yaml may not say so.
    classes = len(description.names) if description.task == "classify" else None
    try:
        model = getattr(tasks, description.class_name)(yaml, ch=channels, nc=classes, verbose=False)
        _restore_layers(model, description)
    except (TypeError, ValueError, LookupError, AttributeError, AssertionError, RuntimeError) as error:
        raise WeightsmithError(f"Ultralytics can't build the model from its yaml: {error!r}") from error
    model.names = dict(description.names)
    model.task = description.task
    if description.keypoint_names:
        model.kpt_names = description.keypoint_names
    if isinstance(description.transforms, SavedObject):
        model.transforms = rebuild(description.transforms)
    return model


def rebuild(saved: Any) -> Any:
    """The object for a part of the saved transforms. It gets its attributes as from the pickle."""
    if isinstance(saved, list | tuple):
        return type(saved)(map(rebuild, saved))
    if isinstance(saved, dict):
        return {key: rebuild(value) for key, value in saved.items()}
    if isinstance(saved, SavedTensor):
        return torch.tensor(saved.values, dtype=getattr(torch, saved.dtype))
    if isinstance(saved, SavedDtype):
        return getattr(torch, saved.name)
    if not isinstance(saved, SavedObject):
        return saved
    made_by = _transform_class(saved)
    if issubclass(made_by, enum.Enum):
        return made_by(*saved.arguments)
    transform: Any = object.__new__(made_by)
    if isinstance(transform, torch.nn.Module):
        torch.nn.Module.__init__(transform)
    vars(transform).update(rebuild(saved.attributes))
    return transform


def exported_call(model: Any, normalization: SavedObject | None, images: torch.Tensor) -> Any:
    """Run the model in export mode, where it returns only what `YOLO()` expects from a runtime.

    `YOLO()` gives a runtime values from 0 to 1, so a classifier's `normalization` is a part of the call.
    """
    if normalization:
        mean, std = (_per_channel(normalization.attributes[key]) for key in ("mean", "std"))
        if mean.any() or (std != 1).any():
            images = (images - torch.from_numpy(mean).to(images)) / torch.from_numpy(std).to(images)
    with _restoring_head(model) as head:
        vars(head).update(export=True, format="onnx", dynamic=_HAS_ANCHORS not in vars(head))
        return model(images)


@contextmanager
def fixed_anchors(model: Any, shape: Sequence[int]) -> Iterator[None]:
    """In the block, `exported_call` has the anchors for this input as constants, and doesn't compute them."""
    with _restoring_head(model) as head:
        with torch.no_grad():
            model(torch.zeros(*shape))
        vars(head)[_HAS_ANCHORS] = True
        yield


@contextmanager
def _restoring_head(model: Any) -> Iterator[Any]:
    """Undo what the block stores on the last layer, which also keeps the anchors of its last call."""
    head = model.model[-1]
    before = dict(vars(head))
    try:
        yield head
    finally:
        vars(head).clear()
        vars(head).update(before)


def _per_channel(saved: Any) -> Any:
    values = saved.values if isinstance(saved, SavedTensor) else saved
    return np.array(values, np.float32).reshape(1, -1, 1, 1)


def _transform_class(saved: SavedObject) -> type:
    """A class that is defined in that very module. Nothing is imported on the checkpoint's word."""
    import torchvision.transforms.v2  # noqa: F401
    import ultralytics.data.augment  # noqa: F401

    module_name = saved.class_name.rpartition(".")[0]
    found = getattr(sys.modules.get(module_name), saved.name, None)
    if not isinstance(found, type) or found.__module__ != module_name:
        raise WeightsmithError(
            f"the model's transforms have {saved.class_name!r:.100}, which is no class of the installed "
            "libraries. Install the versions that trained it."
        )
    return found


def _safe_yaml(saved: dict[str, Any]) -> dict[str, Any]:
    """A copy of the yaml that makes the library run no code of the checkpoint's. Raises if it would.

    The library evaluates `activation` as Python, and calls whatever a layer names.
    """
    yaml = copy.deepcopy(saved)
    activation = yaml.get("activation")
    if activation and not _ACTIVATION.fullmatch(str(activation)):
        raise WeightsmithError(
            f"the model's yaml has the activation {activation!r:.80}, which is code, and a checkpoint's code "
            "is never run. Only a layer of torch.nn with plain arguments is taken, such as nn.ReLU()."
        )
    # Each layer is [from, repeats, class, arguments].
    for layer in [*yaml["backbone"], *yaml["head"]]:
        if not (isinstance(layer, list) and len(layer) == 4 and _is_layer(str(layer[2]))):
            raise WeightsmithError(
                f"the model's yaml has {layer!r:.80}, which is no layer of the installed Ultralytics. "
                "Install the version that trained it."
            )
        if layer[2] == "TorchVision":
            # The third argument names pretrained weights, which it would download.
            layer[3] = [*layer[3][:2], None, *layer[3][3:]]
    return yaml


def _is_layer(name: str) -> bool:
    """Whether the name stands for a layer's class, where the library would look it up."""
    if name.startswith("torchvision.ops."):
        import torchvision

        layer_class: Any = getattr(torchvision.ops, name.removeprefix("torchvision.ops."), None)
    elif name.startswith("nn."):
        layer_class = getattr(torch.nn, name.removeprefix("nn."), None)
    else:
        layer_class = getattr(tasks, name, None)
    # A whole model would read another yaml, which has not been checked.
    return _is_module_class(layer_class) and not issubclass(layer_class, tasks.BaseModel)


def _is_module_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, torch.nn.Module)


def _restore_layers(model: Any, description: Description) -> None:
    """Give the new model's layers the epsilons and activations that the trained one had."""
    layers = dict(model.named_modules(remove_duplicate=False))
    for name, epsilon in description.epsilons.items():
        if name in layers:
            layers[name].eps = epsilon
    for name, (class_name, settings) in description.activations.items():
        activation_class: Any = getattr(torch.nn, class_name, None)
        if name in layers and _is_module_class(activation_class):
            parameters = inspect.signature(activation_class).parameters
            arguments = {key: value for key, value in settings.items() if key in parameters}
            layers[name.removesuffix(".act")].act = activation_class(**arguments)
