"""A classifier's saved transforms as plain data, and what `YOLO()` does with them. This needs no library."""

from dataclasses import dataclass
from typing import Any

from weightsmith.checkpoints.tree import Global, Inert, is_module
from weightsmith.tensors.tensor import Tensor

TORCHVISION = "torchvision.transforms."
# Older versions saved transforms of their own, and the oldest had them in another package.
ULTRALYTICS = "ultralytics.data.augment."
_OLD_PACKAGE = "ultralytics.yolo.data."
_OWN_CLASSES = ("CenterCrop", "ClassifyLetterBox", "ToTensor")
# Transforms hold a few settings each. The limit also ends a cycle.
_MOST_VALUES = 2000
_MOST_LEVELS = 20


@dataclass(frozen=True)
class SavedObject:
    """A transform, or one of torchvision's enums, which has its value as its argument."""

    class_name: str
    arguments: tuple[Any, ...]
    attributes: dict[str, Any]

    @property
    def name(self) -> str:
        """The class's name without its module."""
        return self.class_name.rpartition(".")[2]


@dataclass(frozen=True)
class SavedTensor:
    """A small tensor, such as the channels' means."""

    dtype: str
    values: Any


@dataclass(frozen=True)
class SavedDtype:
    """One of torch's dtypes, by its name."""

    name: str


@dataclass(frozen=True)
class Unsupported:
    """Stands for transforms that can't be rebuilt without the checkpoint's code."""

    # The part that is the cause, such as a class's name.
    part: str


Transforms = SavedObject | Unsupported | None


class _UnsupportedError(Exception):
    pass


def read_transforms(saved: Any) -> Transforms:
    """The pickled `transforms` of a model, if it has any."""
    if saved is None:
        return None
    try:
        transforms = _Reader().read(saved, depth=0)
    except _UnsupportedError as error:
        return Unsupported(f"{error!s:.100}")
    if not isinstance(transforms, SavedObject) or not _steps(transforms):
        return Unsupported("no list of steps")
    return transforms


def are_applied(transforms: SavedObject, size: tuple[int, int]) -> bool:
    """Whether `YOLO()` uses them for a .pt at this size. If they start with another, it takes its default."""
    return bool(_pair(_steps(transforms)[0].attributes.get("size", size)) == size)


def normalization(transforms: SavedObject) -> SavedObject | None:
    """Their last step, if it subtracts a mean and divides by a deviation."""
    last = _steps(transforms)[-1]
    return last if last.name == "Normalize" else None


def frame_as_default(transforms: SavedObject, size: tuple[int, int]) -> bool:
    """Whether, apart from `normalization`, they make of a picture what `YOLO()` makes of it for an export.

    That is to scale its shorter side and crop its centre, or for a size that isn't square, to stretch it.
    """
    steps = _steps(transforms)
    if normalization(transforms):
        steps = steps[:-1]
    if not all(step.class_name.startswith(TORCHVISION) for step in steps):
        return False
    is_square = size[0] == size[1]
    match [step.name for step in steps]:
        case ["Resize", "CenterCrop", "ToTensor"]:
            is_cropped_right = _pair(steps[1].attributes.get("size")) == size
        case ["Resize", "ToTensor"]:
            is_cropped_right = not is_square
        case _:
            return False
    resize = steps[0].attributes
    return (
        is_cropped_right
        and _pair(resize.get("size")) == size
        and isinstance(resize["size"], int) == is_square
        and resize.get("max_size") is None
        and getattr(resize.get("interpolation"), "arguments", None) == ("bilinear",)
    )


def step_names(transforms: SavedObject) -> str:
    """Such as `Resize, ToTensor`."""
    return ", ".join(step.name for step in _steps(transforms))


def _steps(transforms: SavedObject) -> list[SavedObject]:
    steps = transforms.attributes.get("transforms")
    if isinstance(steps, list | tuple) and all(isinstance(step, SavedObject) for step in steps):
        return list(steps)
    return []


def _pair(size: Any) -> Any:
    if isinstance(size, int):
        return size, size
    if isinstance(size, list):
        return tuple(size)
    return size


class _Reader:
    """Converts one pickled value. It takes no class or function but the libraries' own transforms."""

    def __init__(self) -> None:
        self._values_left = _MOST_VALUES

    def read(self, node: Any, depth: int) -> Any:
        self._values_left -= node.size if isinstance(node, Tensor) else 1
        if self._values_left < 0 or depth > _MOST_LEVELS:
            raise _UnsupportedError("more values than settings would take")
        if node is None or isinstance(node, bool | int | float | str):
            return node
        if isinstance(node, list | tuple):
            items = [self.read(item, depth + 1) for item in node]
            return items if isinstance(node, list) else tuple(items)
        if isinstance(node, dict) and all(isinstance(key, str) for key in node):
            return {key: self.read(value, depth + 1) for key, value in node.items()}
        if isinstance(node, Tensor) and node.dtype.name in ("float32", "float64", "float16"):
            return SavedTensor(node.dtype.name, node.array().view(node.dtype.name).tolist())
        if isinstance(node, Global) and node.name in ("torch.float32", "torch.uint8"):
            return SavedDtype(node.name.removeprefix("torch."))
        if isinstance(node, Inert):
            return self._read_object(node, depth)
        raise _UnsupportedError(node.name if isinstance(node, Global) else type(node).__name__)

    def _read_object(self, node: Inert, depth: int) -> SavedObject:
        class_name = node.kind.replace(_OLD_PACKAGE, "ultralytics.data.")
        if (
            not class_name.startswith(TORCHVISION)
            and class_name.removeprefix(ULTRALYTICS) not in _OWN_CLASSES
        ):
            raise _UnsupportedError(node.kind)
        attributes = node.attributes
        if is_module(node):
            attributes = {name: value for name, value in attributes.items() if _is_setting(name, value)}
        return SavedObject(class_name, self.read(node.arguments, depth + 1), self.read(attributes, depth + 1))


def _is_setting(name: Any, value: Any) -> bool:
    """False for what any new module has: its mode, and empty tables of hooks and children."""
    if not str(name).startswith("_"):
        return bool(name != "training")
    if isinstance(value, Inert):
        return value.kind != "builtins.set" or bool(value.elements)
    return not isinstance(value, dict) or bool(value)
