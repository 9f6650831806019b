"""`kind: ultralytics`: a YOLO model, built from the yaml in its checkpoint, whose code never runs."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.models.kinds.base import ModelKind, Opened, Recognized
from weightsmith.models.kinds.ultralytics.description import NOTICES, Description, describe, model_place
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


class UltralyticsOptions(KindOptions, frozen=True, kw_only=True):
    """The keys of `kind: {name: ultralytics}`."""

    imgsz: Annotated[
        tuple[Length, ...], doc("The images' side, or their height and width. Default: as in training.")
    ] = ()
    dynamic: Annotated[bool, doc("Whether an export takes any batch size, height and width.")] = False

    def __post_init__(self) -> None:
        if len(self.imgsz) > 2:
            raise ValueError("imgsz is one number, or [height, width]")


class UltralyticsKind(ModelKind[UltralyticsOptions]):
    """A YOLO model. Its native artifact and its ONNX files are ones that `YOLO()` opens."""

    options_type = UltralyticsOptions
    libraries = ("ultralytics",)
    native_suffix = ".pt"
    native_needs_library = True

    @classmethod
    def recognize(cls, folder: Path | None, checkpoint: Checkpoint) -> Recognized | None:
        place = model_place(checkpoint)
        if place is None:
            return None
        return Recognized(source={"weights": place})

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
        step = max(_stride(module), 32)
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
        return functools.partial(exported_call, module)

    def batches(self, module: Callable[[], nn.Module], graph: ModelSpec) -> Batches:
        from weightsmith.models.kinds.samples import ImageBatches
        from weightsmith.models.kinds.ultralytics.library import preprocess

        process = functools.partial(preprocess, self._description.task)
        return ImageBatches(_INPUT, self.spec.samples, self.source.root, process)

    def class_names(self, module: nn.Module) -> Mapping[str, int]:
        return {name: index for index, name in self._description.names.items()}

    def metadata(self, module: Callable[[], nn.Module], graph: ModelSpec) -> dict[str, str]:
        model: Any = module()
        description = self._description
        first_input = next(iter(graph.tensors.values()))
        batch, *_, height, width = first_input.axes
        is_fixed = isinstance(height, int) and isinstance(width, int)
        if not is_fixed:
            height, width = self._image_size(model)
        if not isinstance(batch, int):
            batch = 1
        values = description.notices | {
            "task": description.task,
            "names": description.names,
            "stride": _stride(model),
            "imgsz": [height, width],
            "batch": batch,
            "channels": _channels(model),
            # Not every task's model has this attribute.
            "end2end": bool(getattr(model, "end2end", False)),
            "args": {"dynamic": not is_fixed},
        }
        if description.task == "pose":
            values["kpt_shape"] = list(model.model[-1].kpt_shape)
        if description.keypoint_names:
            values["kpt_names"] = description.keypoint_names
        return {key: str(value) for key, value in values.items()}

    def write_native(self, weights: Weights, path: Path, threads: int | None) -> None:
        import torch

        from weightsmith.models.torch_interop import to_state_dict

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
        written = describe(open_checkpoint(path), "model")
        # The outputs wouldn't show these.
        for key in ("task", "names", "size", "keypoint_names"):
            actual = getattr(written, key)
            wanted = getattr(expected, key)
            if actual != wanted:
                raise CheckError(f"it has {key} {actual!r:.80}, not {wanted!r:.80}")
        return Opened(opened.model)

    @functools.cached_property
    def _description(self) -> Description:
        source = self.source.open()
        return describe(source.checkpoint, source.place)

    def _image_size(self, module: nn.Module) -> tuple[int, int]:
        """The height and width, rounded up to a multiple of the stride as `YOLO()` does."""
        stride = _stride(module)
        sides = self.options.imgsz or self._description.size
        return _round_up(sides[0], stride), _round_up(sides[-1], stride)


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _stride(model: Any) -> int:
    return int(max(model.stride))


def _channels(model: Any) -> int:
    return int(model.yaml.get("channels", 3))
