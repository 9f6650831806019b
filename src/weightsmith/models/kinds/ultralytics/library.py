"""The calls into Ultralytics: building a model, running it as an export does, and preprocessing."""

import copy
import inspect
import re
from typing import Any

import numpy as np
import torch
from ultralytics.nn import tasks

from weightsmith.errors import WeightsmithError
from weightsmith.models.kinds.ultralytics.description import Description

# A layer of torch.nn with plain arguments, such as `nn.LeakyReLU(0.1)`.
_ACTIVATION = re.compile(r"(torch\.)?nn\.[A-Z]\w*\([\w\s.,=+-]*\)", re.ASCII)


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
    return model


def exported_call(model: Any, images: torch.Tensor) -> Any:
    """Run the model in export mode, where it returns only what `YOLO()` expects from a runtime."""
    head = model.model[-1]
    before = dict(vars(head))
    vars(head).update(export=True, format="onnx", dynamic=True)
    try:
        return model(images)
    finally:
        # The head also keeps the anchors of the last call.
        vars(head).clear()
        vars(head).update(before)


def preprocess(task: str, image: Any, size: tuple[int, int]) -> torch.Tensor:
    """An image as the model's input: cropped for a classifier, and letterboxed for the other tasks."""
    from ultralytics.data import augment

    library: Any = augment
    if task == "classify":
        return torch.as_tensor(library.classify_transforms(size)(image))
    boxed = library.LetterBox(size, auto=False)(image=np.atleast_3d(np.array(image)))
    return torch.from_numpy(np.atleast_3d(boxed)).permute(2, 0, 1).float() / 255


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
