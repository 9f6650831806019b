"""`kind: ultralytics`: a YOLO model, built from the yaml in its checkpoint, whose code never runs."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from weightsmith.checkpoints.entries import entry
from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.models.kinds.base import ModelKind, Opened, Recognized
from weightsmith.models.kinds.exports import OpensExports
from weightsmith.models.kinds.ultralytics.description import (
    NOTICES,
    Description,
    describe,
    model_place,
    saved_transforms,
    training_size,
)
from weightsmith.models.kinds.ultralytics.transforms import (
    SavedObject,
    Transforms,
    Unsupported,
    are_applied,
    frame_as_default,
    normalization,
    step_names,
)
from weightsmith.schema.base import doc
from weightsmith.schema.kind import FROM_KIND, KindOptions
from weightsmith.schema.model import GraphSpec, Input, Length, ModelSpec, Output

if TYPE_CHECKING:
    from torch import nn

    from weightsmith.checkpoints.checkpoint import Checkpoint
    from weightsmith.models.kinds.base import Batches
    from weightsmith.tensors.weights import Weights

_INPUT = "images"
_CALL = "exported"
# Whatever the model's own stride, `YOLO()` rounds a .pt's size up to a multiple of this.
_LEAST_STRIDE = 32
# For each format but ONNX that `YOLO()` opens, the file in which it looks for the metadata.
_METADATA_FILES = {
    "torchscript": "config.txt",
    "litert": "metadata.json",
    "openvino": "metadata.yaml",
    "ncnn": "metadata.yaml",
    "executorch": "metadata.yaml",
}
# It knows these formats by their folders' names.
_FOLDER_FORMATS = ("openvino", "ncnn", "executorch")
_WITHOUT_CHECK = "`kind: {name: ultralytics, check_transforms: false}`"


class UltralyticsOptions(KindOptions, frozen=True, kw_only=True):
    """The keys of `kind: {name: ultralytics}`."""

    imgsz: Annotated[
        tuple[Length, ...], doc("The images' side, or their height and width. Default: as in training.")
    ] = ()
    dynamic: Annotated[bool, doc("Whether an export takes any batch size, height and width.")] = False
    check_transforms: Annotated[
        bool, doc("Refuse a classifier's artifact for which `YOLO()` would preprocess pictures otherwise.")
    ] = True

    def __post_init__(self) -> None:
        if len(self.imgsz) > 2:
            raise ValueError("imgsz is one number, or [height, width]")


class UltralyticsKind(OpensExports, ModelKind[UltralyticsOptions]):
    """A YOLO model. Its native artifact and its exports are ones that `YOLO()` opens."""

    options_type = UltralyticsOptions
    libraries = ("ultralytics",)
    native_suffix = ".pt"
    native_needs_library = True
    casts_modules = True

    @classmethod
    def recognize(cls, folder: Path | None, checkpoint: Checkpoint) -> Recognized | None:
        place = model_place(checkpoint)
        if place is None:
            return None
        recognized = Recognized(source={"weights": place})
        transforms = saved_transforms(entry(checkpoint, place))
        if transforms is None:
            return recognized
        problem = _export_problem(transforms, training_size(checkpoint, "classify"))
        if not problem:
            return recognized
        half_format = "safetensors" if isinstance(transforms, Unsupported) else "native"
        lines = (f"# There is no export, since {problem}.", f"# To add one anyway, set {_WITHOUT_CHECK}.")
        artifacts = {"half": {"format": half_format, "dtype": "float16"}}
        return dataclasses.replace(recognized, artifacts=artifacts, lines=lines)

    @classmethod
    def export_ending(cls, format_name: str) -> str:
        return f"_{format_name}_model" if format_name in _FOLDER_FORMATS else ""

    def facts(self) -> dict[str, Any]:
        return {"the model's description": repr(self._description)}

    def copied_entries(self) -> Collection[str]:
        return NOTICES

    def build(self) -> nn.Module:
        from weightsmith.models.kinds.ultralytics.library import build

        module: nn.Module = build(self._description)
        return module

    def signature(self, module: nn.Module) -> GraphSpec:
        height, width = self._image_size(module)
        channels = _channels(module)
        outputs = {"output0": Output()}
        if self._description.task == "segment":
            outputs["output1"] = Output()
        if not self.options.dynamic:
            images = Input((1, channels, height, width), data=FROM_KIND)
            return GraphSpec(inputs={_INPUT: images}, call=_CALL, outputs=outputs)
        step = max(_stride(module), _LEAST_STRIDE)
        return GraphSpec(
            inputs={_INPUT: Input(("batch", channels, "height", "width"), data=FROM_KIND)},
            call=_CALL,
            dims={"batch": (2, 1), "height": (height, height + step), "width": (width, width + 2 * step)},
            outputs=outputs,
        )

    def callee(self, module: nn.Module, call: str) -> Callable[..., Any] | None:
        from weightsmith.models.kinds.ultralytics.library import exported_call

        if call != _CALL:
            return None
        transforms = self._applied_transforms
        return functools.partial(exported_call, module, normalization(transforms) if transforms else None)

    def batches(self, module: Callable[[], nn.Module], graph: ModelSpec) -> Batches:
        from weightsmith.models.kinds.ultralytics.images import YoloBatches
        from weightsmith.models.kinds.ultralytics.library import rebuild

        steps = None
        if transforms := self._applied_transforms:
            steps = rebuild(transforms)
            if normalization(transforms):
                steps.transforms = steps.transforms[:-1]
        return YoloBatches(_INPUT, self.spec.samples, self.source.root, self._description.task, steps)

    def class_names(self, module: nn.Module) -> Mapping[str, int]:
        return {name: index for index, name in self._description.names.items()}

    def metadata(self, module: Callable[[], nn.Module], graph: ModelSpec) -> dict[str, str]:
        return {key: str(value) for key, value in self._metadata(module(), graph).items()}

    def exporting(
        self, format_name: str, module: nn.Module, graph: ModelSpec
    ) -> AbstractContextManager[None]:
        from weightsmith.models.kinds.ultralytics.library import fixed_anchors

        axes = next(iter(graph.tensors.values())).axes
        sizes = [axis for axis in axes if isinstance(axis, int)]
        # ncnn has no layers for computing the anchors.
        if format_name == "ncnn" and graph.call == _CALL and len(sizes) == len(axes):
            return fixed_anchors(module, sizes)
        return nullcontext()

    def export_files(
        self, format_name: str, module: Callable[[], nn.Module], graph: ModelSpec
    ) -> dict[str, str]:
        name = _METADATA_FILES.get(format_name)
        if name is None:
            return {}
        values = self._metadata(module(), graph)
        if not name.endswith(".yaml"):
            return {name: json.dumps(values)}
        import yaml

        return {name: yaml.safe_dump(values, sort_keys=False)}

    def output_units(
        self, format_name: str, module: Callable[[], nn.Module], graph: ModelSpec
    ) -> dict[str, list[float]]:
        """`YOLO()` takes the boxes and keypoints of a LiteRT file as fractions of the image's size."""
        if format_name != "litert" or graph.call != _CALL or self._description.task == "classify":
            return {}
        values = self._metadata(module(), graph)
        if values["end2end"]:
            return {}
        height, width = values["imgsz"]
        # The box comes first, then the classes' scores, and then what the task adds.
        units = [width, height, width, height] + [1] * len(values["names"])
        if "kpt_shape" in values:
            keypoints, numbers = values["kpt_shape"]
            units += [width, height, 1][:numbers] * keypoints
        return {next(iter(graph.outputs)): units}

    def write_native(self, weights: Weights, path: Path, threads: int | None) -> None:
        import torch

        from weightsmith.models.torch_interop import to_state_dict

        transforms = self._description.transforms
        if isinstance(transforms, Unsupported) and self.options.check_transforms:
            raise WeightsmithError(
                f"{_describe_unsupported(transforms)}. So YOLO() would give other answers. Write the weights "
                f"as `format: safetensors`, or to do without the transforms, set {_WITHOUT_CHECK}."
            )
        model = self.build().eval().requires_grad_(False)
        state = {name: tensor.clone() for name, tensor in to_state_dict(weights).items()}
        if differing := sorted(state.keys() ^ model.state_dict().keys()):
            raise WeightsmithError(
                f"YOLO() needs exactly the model's tensors, and these differ: {listing(differing)}"
            )
        # Assigning keeps each tensor's dtype.
        model.load_state_dict(state, assign=True)
        height, width = self._image_size(model)
        size = height if height == width else [height, width]
        train_args = {"task": self._description.task, "imgsz": size}
        checkpoint = {"model": model, "train_args": train_args, "epoch": -1} | self._description.notices
        # Given a path, torch would write its name into the file.
        with path.open("wb") as file:
            torch.save(checkpoint, file)

    def read_native(self, path: Path) -> Weights:
        from weightsmith.checkpoints.find import find_weights
        from weightsmith.checkpoints.open import open_checkpoint

        return find_weights(open_checkpoint(path), "model")[1]

    def reopen(self, path: Path) -> Opened:
        self.require_libraries()
        import ultralytics

        from weightsmith.checkpoints.open import open_checkpoint

        library: Any = ultralytics
        opened = library.YOLO(str(path))
        expected = dataclasses.replace(self._description, size=self._image_size(opened.model))
        if isinstance(expected.transforms, Unsupported):
            expected = dataclasses.replace(expected, transforms=None)
        written = describe(open_checkpoint(path), "model")
        # The outputs wouldn't show these.
        for key in ("task", "names", "size", "keypoint_names", "transforms"):
            actual = getattr(written, key)
            wanted = getattr(expected, key)
            if actual != wanted:
                raise CheckError(f"it has {key} {actual!r:.80}, not {wanted!r:.80}")
        return Opened(opened.model)

    @functools.cached_property
    def _description(self) -> Description:
        source = self.source.open()
        return describe(source.checkpoint, source.place)

    def _metadata(self, model: Any, graph: ModelSpec) -> dict[str, Any]:
        """What `YOLO()` reads in an export. Raises if it would give other answers than for the source."""
        description = self._description
        usual_height, usual_width = self._image_size(model)
        problem = _export_problem(description.transforms, (usual_height, usual_width))
        if problem and self.options.check_transforms:
            raise WeightsmithError(
                f"{problem}. So YOLO() would give other answers. If your own code preprocesses the pictures, "
                f"set {_WITHOUT_CHECK}."
            )
        batch, *_, height, width = next(iter(graph.tensors.values())).axes
        # YOLO() fills up a batch only for a file that is not dynamic.
        is_dynamic = isinstance(height, str) and isinstance(width, str) and _fixed_or(batch, 1) == 1
        values = description.notices | {
            "task": description.task,
            "names": description.names,
            "stride": _stride(model),
            "imgsz": [_fixed_or(height, usual_height), _fixed_or(width, usual_width)],
            "batch": _fixed_or(batch, 1),
            "channels": _channels(model),
            # Not every task's model has this attribute.
            "end2end": bool(getattr(model, "end2end", False)),
            "args": {"dynamic": is_dynamic},
        }
        if description.task == "pose":
            values["kpt_shape"] = list(model.model[-1].kpt_shape)
        if description.keypoint_names:
            values["kpt_names"] = description.keypoint_names
        return values

    @property
    def _applied_transforms(self) -> SavedObject | None:
        """The saved transforms, if `YOLO()` applies them to the source at the artifacts' size."""
        transforms = self._description.transforms
        sides = self.options.imgsz or self._description.size
        if isinstance(transforms, SavedObject) and are_applied(transforms, _as_run((sides[0], sides[-1]))):
            return transforms
        return None

    def _image_size(self, module: nn.Module) -> tuple[int, int]:
        """The height and width, rounded up to a multiple of the stride as `YOLO()` does."""
        stride = _stride(module)
        sides = self.options.imgsz or _as_run(self._description.size)
        return _round_up(sides[0], stride), _round_up(sides[-1], stride)


def _export_problem(transforms: Transforms, size: tuple[int, int]) -> str:
    """Why `YOLO()` would preprocess otherwise for an export than for the source. Empty if it wouldn't."""
    if isinstance(transforms, Unsupported):
        return _describe_unsupported(transforms)
    size = _as_run(size)
    if transforms is None or not are_applied(transforms, size) or frame_as_default(transforms, size):
        return ""
    return (
        "an export gets the default resize and crop, and the classifier's saved transforms "
        f"({step_names(transforms)!r:.200}) make another picture"
    )


def _describe_unsupported(transforms: Unsupported) -> str:
    return f"the classifier's saved transforms have {transforms.part!r}, which can't be rebuilt as plain data"


def _as_run(size: tuple[int, int]) -> tuple[int, int]:
    """The size at which `YOLO()` runs a .pt that is meant for this one."""
    return _round_up(size[0], _LEAST_STRIDE), _round_up(size[1], _LEAST_STRIDE)


def _fixed_or(axis: int | str, default: int) -> int:
    return axis if isinstance(axis, int) else default


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _stride(model: Any) -> int:
    return int(max(model.stride))


def _channels(model: Any) -> int:
    return int(model.yaml.get("channels", 3))
