"""`kind: ultralytics`: a YOLO model, built from the yaml in its checkpoint, whose code never runs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.models.kinds.base import ModelKind, Opened, Recognized
from weightsmith.models.kinds.ultralytics.description import Description, describe, model_place
from weightsmith.schema.base import doc
from weightsmith.schema.kind import FROM_KIND, KindOptions
from weightsmith.schema.model import GraphSpec, Input, Length, ModelSpec, Output

if TYPE_CHECKING:
    from torch import nn

    from weightsmith.checkpoints.checkpoint import Checkpoint
    from weightsmith.models.batches import Batches
    from weightsmith.tensors.weights import Weights

_INPUT = "images"
_CALL = "exported"


class UltralyticsOptions(KindOptions, frozen=True, kw_only=True):
    imgsz: Annotated[
        tuple[Length, ...], doc("The images' side, or their height and width. Default: as in training.")
    ] = ()
    dynamic: Annotated[bool, doc("Whether an export takes any batch size, height and width.")] = False

    def __post_init__(self) -> None:
        if len(self.imgsz) > 2:
            raise ValueError("imgsz is one number, or [height, width]")


class UltralyticsKind(ModelKind[UltralyticsOptions]):
    options_type = UltralyticsOptions
    libraries = ("ultralytics",)
    native_suffix = ".pt"
    native_needs_library = True

    @classmethod
    def recognize(cls, folder: Path | None, checkpoint: Checkpoint) -> Recognized | None:
        place = model_place(checkpoint)
        return Recognized(source={"weights": place}) if place else None

    def facts(self) -> dict[str, Any]:
        return {"the model's description": repr(self._described)}

    def copied_entries(self) -> Collection[str]:
        return ("version", "license", "docs")

    def build(self) -> nn.Module:
        from weightsmith.models.kinds.ultralytics.library import build

        module: nn.Module = build(self._described)
        return module

    def signature(self, module: nn.Module) -> GraphSpec:
        stride, (height, width) = _stride(module), self._size(module)
        channels = _channels(module)
        names = ("output0", "output1") if self._described.task == "segment" else ("output0",)
        outputs = {name: Output() for name in names}
        if not self.options.dynamic:
            return GraphSpec(
                {_INPUT: Input((1, channels, height, width), data=FROM_KIND)}, _CALL, {}, outputs
            )
        step = max(stride, 32)
        return GraphSpec(
            {_INPUT: Input(("batch", channels, "height", "width"), data=FROM_KIND)},
            _CALL,
            {"batch": (2, 1), "height": (height, height + step), "width": (width, width + 2 * step)},
            outputs,
        )

    def callee(self, module: nn.Module, call: str) -> Callable[..., Any] | None:
        from weightsmith.models.kinds.ultralytics.library import exported_call

        return functools.partial(exported_call, module) if call == _CALL else None

    def batches(self, module: Callable[[], nn.Module], graph: ModelSpec) -> Batches:
        from weightsmith.models.kinds.pictures import Pictures
        from weightsmith.models.kinds.ultralytics.library import preprocess

        process = functools.partial(preprocess, self._described.task)
        return Pictures(_INPUT, self.spec.samples, self.source.root, process)

    def class_names(self, module: nn.Module) -> Mapping[str, int]:
        return {name: index for index, name in self._described.names.items()}

    def metadata(self, module: Callable[[], nn.Module], graph: ModelSpec) -> dict[str, str]:
        model: Any = module()
        described, (batch, *_, height, width) = self._described, next(iter(graph.tensors.values())).axes
        is_fixed = isinstance(height, int) and isinstance(width, int)
        values = described.notices | {
            "task": described.task,
            "names": described.names,
            "stride": _stride(model),
            "imgsz": [height, width] if is_fixed else list(self._size(model)),
            "batch": batch if isinstance(batch, int) else 1,
            "channels": _channels(model),
            "end2end": bool(getattr(model, "end2end", False)),
            "args": {"dynamic": not is_fixed},
        }
        if described.task == "pose":
            values["kpt_shape"] = list(model.model[-1].kpt_shape)
        if described.keypoint_names:
            values["kpt_names"] = described.keypoint_names
        return {key: str(value) for key, value in values.items()}

    def write_native(self, weights: Weights, path: Path, threads: int | None) -> None:
        import torch

        from weightsmith.models.torch_interop import to_state_dict

        model = self.build().eval().requires_grad_(False)
        state = {name: tensor.clone() for name, tensor in to_state_dict(weights).items()}
        if odd := sorted(state.keys() ^ model.state_dict().keys()):
            raise WeightsmithError(
                f"YOLO() needs exactly the model's tensors, and these differ: {listing(odd)}"
            )
        # Assigning keeps each tensor's dtype.
        model.load_state_dict(state, assign=True)
        height, width = self._size(model)
        settings = {"task": self._described.task, "imgsz": height if height == width else [height, width]}
        # Given a path, torch would write its name into the file.
        with path.open("wb") as file:
            torch.save({"model": model, "train_args": settings, "epoch": -1} | self._described.notices, file)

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
        expected = dataclasses.replace(self._described, size=self._size(opened.model))
        found = describe(open_checkpoint(path), "model")
        # The outputs wouldn't show these.
        for key in ("task", "names", "size", "keypoint_names"):
            if getattr(found, key) != getattr(expected, key):
                raise CheckError(
                    f"it has {key} {getattr(found, key)!r:.80}, not {getattr(expected, key)!r:.80}"
                )
        return Opened(opened.model)

    @functools.cached_property
    def _described(self) -> Description:
        source = self.source.open()
        return describe(source.checkpoint, source.place)

    def _size(self, module: nn.Module) -> tuple[int, int]:
        """Rounded up to the stride, as `YOLO()` does."""
        stride, sides = _stride(module), self.options.imgsz or self._described.size
        return sides[0] + -sides[0] % stride, sides[-1] + -sides[-1] % stride


def _stride(model: Any) -> int:
    return int(max(model.stride))


def _channels(model: Any) -> int:
    return int(model.yaml.get("channels", 3))
