"""What a checkpoint of Ultralytics' says about its model, read as plain data."""

from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.entries import entry, inside, plain_entry, top_entries
from weightsmith.checkpoints.tree import is_module
from weightsmith.errors import WeightsmithError
from weightsmith.models.kinds.ultralytics.transforms import Transforms, read_transforms

# Each task, by the name of its model's class.
TASKS = {
    "DetectionModel": "detect",
    "SegmentationModel": "segment",
    "PoseModel": "pose",
    "OBBModel": "obb",
    "ClassificationModel": "classify",
}
# The checkpoint's entries that are passed on to artifacts.
NOTICES = ("version", "license", "docs")


@dataclass(frozen=True)
class Description:
    """All that building the model needs, besides its weights."""

    class_name: str
    yaml: dict[str, Any]
    # Each class's name, by its index.
    names: dict[int, str]
    # The height and width that it was trained at.
    size: tuple[int, int]
    keypoint_names: Any
    # What a classifier's trainer did to the pictures for validation.
    transforms: Transforms
    # Training code may change these after building, and versions differ in them. All are by module name.
    activations: dict[str, tuple[str, dict[str, Any]]]
    epsilons: dict[str, float]
    # The checkpoint's version and licence.
    notices: dict[str, str]

    @property
    def task(self) -> str:
        return TASKS[self.class_name]


def model_place(checkpoint: Checkpoint) -> str | None:
    """Where the model is that `YOLO()` would take, if it is of a task that we know."""
    top = inside(checkpoint.tree)
    place = "ema" if is_module(top.get("ema")) else "model"
    if is_module(top.get(place)) and _class_name(top[place]) in TASKS:
        return place
    return None


def describe(checkpoint: Checkpoint, place: str) -> Description:
    """Read the description of the pickled model at `place`."""
    model = entry(checkpoint, place or ".")
    if not is_module(model) or _class_name(model) not in TASKS:
        held = model.kind if is_module(model) else "only weights"
        raise WeightsmithError(
            f"kind ultralytics needs a checkpoint that Ultralytics saved, for one of the tasks "
            f"{', '.join(TASKS.values())}, and this one holds {held}. "
            "Leave `kind` out, and write `model` and `inputs` in the recipe."
        )
    top = top_entries(checkpoint)
    class_name = _class_name(model)
    yaml = _read_yaml(model)
    layers = _layers(model)
    return Description(
        class_name=class_name,
        yaml=yaml,
        names=_class_names(model, yaml["nc"]),
        size=training_size(checkpoint, TASKS[class_name]),
        keypoint_names=plain_entry(model.attributes.get("kpt_names")),
        transforms=saved_transforms(model),
        activations={
            name: (layer.kind.rpartition(".")[2], _settings(layer))
            for name, layer in layers.items()
            if name.endswith(".act") and layer.kind.startswith("torch.nn.modules.")
        },
        epsilons={
            name: layer.attributes["eps"] for name, layer in layers.items() if "eps" in layer.attributes
        },
        notices={key: top[key] for key in NOTICES if isinstance(top.get(key), str)},
    )


def saved_transforms(model: Any) -> Transforms:
    """Those of a pickled classifier. `YOLO()` reads no other model's."""
    if TASKS[_class_name(model)] != "classify":
        return None
    return read_transforms(inside(model).get("transforms"))


def training_size(checkpoint: Checkpoint, task: str) -> tuple[int, int]:
    """The height and width that the checkpoint was trained at."""
    default = 224 if task == "classify" else 640
    size = plain_entry(inside(top_entries(checkpoint).get("train_args")).get("imgsz")) or default
    if isinstance(size, list | tuple):
        return int(size[0]), int(size[-1])
    return int(size), int(size)


def _class_name(model: Any) -> str:
    return str(model.kind).removeprefix("ultralytics.nn.tasks.")


def _read_yaml(model: Any) -> dict[str, Any]:
    yaml = plain_entry(model.attributes.get("yaml"))
    if not (isinstance(yaml, dict) and {"backbone", "head", "nc"} <= yaml.keys()):
        raise WeightsmithError(
            "the checkpoint's model has no `yaml` that lists its layers, so it can't be built"
        )
    if "yaml_file" in yaml:
        # It is a path of the machine that trained. Windows's rules take both kinds of slash.
        yaml["yaml_file"] = PureWindowsPath(str(yaml["yaml_file"])).name
    return yaml


def _class_names(model: Any, count: int) -> dict[int, str]:
    """They are saved as a dict or a list. Without any, each class is named by its index."""
    names = plain_entry(model.attributes.get("names"))
    if not isinstance(names, dict):
        names = dict(enumerate(names or range(count)))
    return {int(index): str(name) for index, name in names.items()}


def _layers(model: Any, prefix: str = "") -> dict[str, Any]:
    """All submodules of a pickled module, by their dotted names."""
    # Finding the weights has already held this tree to the limits on depth and size.
    layers: dict[str, Any] = {}
    for name, layer in model.attributes["_modules"].items():
        if is_module(layer):
            layers[f"{prefix}{name}"] = layer
            layers.update(_layers(layer, f"{prefix}{name}."))
    return layers


def _settings(layer: Any) -> dict[str, Any]:
    """A layer's scalar attributes, such as a LeakyReLU's slope."""
    return {
        name: value
        for name, value in layer.attributes.items()
        if isinstance(value, str | int | float) and name != "training" and not name.startswith("_")
    }
