"""Making and running a model with the library."""

import copy
import inspect
import re
from typing import Any

import numpy as np
import torch
from ultralytics.nn import tasks

from weightsmith.errors import WeightsmithError
from weightsmith.models.kinds.ultralytics.description import Description

_ACTIVATION = re.compile(r"(torch\.)?nn\.[A-Z]\w*\([\w\s.,=+-]*\)", re.ASCII)


def build(described: Description) -> Any:
    yaml = _safe_yaml(described.yaml)
    channels = yaml.get("channels", yaml.get("ch", 3))
    # A classifier's last layer is resized for the data, and its yaml may not say so.
    classes = len(described.names) if described.task == "classify" else None
    try:
        model = getattr(tasks, described.class_name)(yaml, ch=channels, nc=classes, verbose=False)
        _restore_layers(model, described)
    except (TypeError, ValueError, LookupError, AttributeError, AssertionError, RuntimeError) as error:
        raise WeightsmithError(f"Ultralytics can't build the model from its yaml: {error!r}") from error
    model.names, model.task = dict(described.names), described.task
    if described.keypoint_names:
        model.kpt_names = described.keypoint_names
    return model


def exported_call(model: Any, images: torch.Tensor) -> Any:
    """In export mode the head returns only the tensors that `YOLO()` expects from a runtime."""
    head = model.model[-1]
    settings = {"export": True, "format": "onnx", "dynamic": True}
    before = dict(vars(head))
    vars(head).update(settings)
    try:
        return model(images)
    finally:
        # The head also keeps the anchors of the last call.
        vars(head).clear()
        vars(head).update(before)


def preprocess(task: str, image: Any, size: tuple[int, int]) -> torch.Tensor:
    from ultralytics.data import augment

    library: Any = augment
    if task == "classify":
        return torch.as_tensor(library.classify_transforms(size)(image))
    boxed = library.LetterBox(size, auto=False)(image=np.atleast_3d(np.array(image)))
    return torch.from_numpy(np.atleast_3d(boxed)).permute(2, 0, 1).float() / 255


def _safe_yaml(saved: dict[str, Any]) -> dict[str, Any]:
    """The library evaluates `activation` as Python, and calls whatever a layer names."""
    yaml = copy.deepcopy(saved)
    if (activation := yaml.get("activation")) and not _ACTIVATION.fullmatch(str(activation)):
        raise WeightsmithError(
            f"the model's yaml has the activation {activation!r:.80}, which is code, and a checkpoint's code "
            "is never run. Only a layer of torch.nn with plain arguments is taken, such as nn.ReLU()."
        )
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
    if name.startswith("torchvision.ops."):
        import torchvision

        found = getattr(torchvision.ops, name.removeprefix("torchvision.ops."), None)
    else:
        found = getattr(torch.nn, name[3:], None) if name.startswith("nn.") else getattr(tasks, name, None)
    # A whole model would read another yaml, which nobody has looked at.
    return _is_module_class(found) and not issubclass(found, tasks.BaseModel)  # type: ignore[arg-type]


def _is_module_class(found: Any) -> bool:
    return isinstance(found, type) and issubclass(found, torch.nn.Module)


def _restore_layers(model: Any, described: Description) -> None:
    layers = dict(model.named_modules(remove_duplicate=False))
    for name, epsilon in described.epsilons.items():
        if name in layers:
            layers[name].eps = epsilon
    for name, (class_name, settings) in described.activations.items():
        made: Any = getattr(torch.nn, class_name, None)
        if name in layers and _is_module_class(made):
            taken = inspect.signature(made).parameters
            activation = made(**{key: value for key, value in settings.items() if key in taken})
            layers[name.removesuffix(".act")].act = activation
