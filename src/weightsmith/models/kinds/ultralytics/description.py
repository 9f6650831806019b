"""What a checkpoint of Ultralytics' says about its model, read as plain data."""

from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.entries import entry, inside, plain_entry, top_entries
from weightsmith.checkpoints.tree import is_module
from weightsmith.errors import WeightsmithError

# Each task, by the name of its model's class.
TASKS = {
    "DetectionModel": "detect",
    "SegmentationModel": "segment",
    "PoseModel": "pose",
    "OBBModel": "obb",
    "ClassificationModel": "classify",
}


@dataclass(frozen=True)
class Description:
    class_name: str
    yaml: dict[str, Any]
    names: dict[int, str]
    # The height and width that it was trained at.
    size: tuple[int, int]
    keypoint_names: Any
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
    place = next((key for key in ("ema", "model") if is_module(top.get(key))), None)
    return place if place and _class_name(top[place]) in TASKS else None


def describe(checkpoint: Checkpoint, place: str) -> Description:
    model, top = entry(checkpoint, place or "."), top_entries(checkpoint)
    if not is_module(model) or _class_name(model) not in TASKS:
        found = model.kind if is_module(model) else "only weights"
        raise WeightsmithError(
            f"kind ultralytics needs a checkpoint that Ultralytics saved, for one of the tasks "
            f"{', '.join(TASKS.values())}, and this one holds {found}. "
            "Leave `kind` out, and write `model` and `inputs` in the recipe."
        )
    yaml, names = (plain_entry(model.attributes.get(key)) for key in ("yaml", "names"))
    if not (isinstance(yaml, dict) and {"backbone", "head", "nc"} <= yaml.keys()):
        raise WeightsmithError(
            "the checkpoint's model has no `yaml` that lists its layers, so it can't be built"
        )
    if "yaml_file" in yaml:
        # It is a path of the machine that trained. Windows's rules take both kinds of slash.
        yaml["yaml_file"] = PureWindowsPath(str(yaml["yaml_file"])).name
    names = names if isinstance(names, dict) else dict(enumerate(names or range(yaml["nc"])))
    default = 224 if TASKS[_class_name(model)] == "classify" else 640
    size = plain_entry(inside(top.get("train_args")).get("imgsz")) or default
    sides = size if isinstance(size, list | tuple) else [size]
    layers = _layers(model)
    return Description(
        class_name=_class_name(model),
        yaml=yaml,
        names={int(index): str(name) for index, name in names.items()},
        size=(int(sides[0]), int(sides[-1])),
        keypoint_names=plain_entry(model.attributes.get("kpt_names")),
        activations={
            name: (layer.kind.rpartition(".")[2], _settings(layer))
            for name, layer in layers.items()
            if name.endswith(".act") and layer.kind.startswith("torch.nn.modules.")
        },
        epsilons={name: each.attributes["eps"] for name, each in layers.items() if "eps" in each.attributes},
        notices={key: top[key] for key in ("version", "license", "docs") if isinstance(top.get(key), str)},
    )


def _class_name(model: Any) -> str:
    return str(model.kind).removeprefix("ultralytics.nn.tasks.")


def _layers(model: Any, prefix: str = "") -> dict[str, Any]:
    """Finding the weights has already held this tree to the limits on depth and size."""
    found: dict[str, Any] = {}
    for name, layer in model.attributes["_modules"].items():
        if is_module(layer):
            found |= {f"{prefix}{name}": layer} | _layers(layer, f"{prefix}{name}.")
    return found


def _settings(layer: Any) -> dict[str, Any]:
    return {
        name: value
        for name, value in layer.attributes.items()
        if isinstance(value, str | int | float) and name != "training" and not name.startswith("_")
    }
