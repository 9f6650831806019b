"""Which tensors of a single-file checkpoint make up each component's, by the library's own conversion.

diffusers renames, slices, transposes and joins them. Its code is run here on tensors without values. All that
copies or moves a tensor is skipped, so each result is still a view of a stored tensor, and shows which.
"""

from collections.abc import Mapping
from typing import Any

import torch

from weightsmith.errors import WeightsmithError, listing
from weightsmith.models.kinds.diffusers import internals
from weightsmith.models.kinds.diffusers.files import PipelineFiles
from weightsmith.models.kinds.diffusers.loading import PipelineLoader
from weightsmith.models.value_flow import CallWatcher, Labels, TorchCall, writes_in_place
from weightsmith.transforms.conversion import Converted, View

# Each stored tensor's dtype and shape, by its name.
Outline = Mapping[str, tuple[str, tuple[int, ...]]]

_KEEP_THE_VALUES = frozenset({"clone", "contiguous", "to", "cpu", "float"})


def conversion(outline: Outline, files: PipelineFiles, loader: PipelineLoader) -> dict[str, Converted]:
    """Each weight of the components that the file holds, as COMPONENT.NAME."""
    follower = _ViewFollower()
    state = without_values(outline)
    for name, tensor in state.items():
        follower.origins[tensor] = name
    converted: dict[str, Converted] = {}
    for component in files.without_weights(()):
        with follower:
            model = loader.convert(component, state)
        if model is None:
            continue
        weights = {name: follower.converted(tensor) for name, tensor in model.state_dict().items()}
        found = {f"{component}.{name}": weight for name, weight in weights.items() if weight}
        absent = [name for name, weight in weights.items() if not weight]
        if absent and any(weight.views for weight in found.values()):
            raise WeightsmithError(
                f"diffusers finds no tensor in the file that holds {listing(absent, 3)} of {component}. "
                "Check that `kind.files` is the configuration of this very model. If it is, open the file "
                "with from_single_file, and use the folder that save_pretrained writes."
            )
        if not absent:
            converted |= found
    if not converted:
        raise WeightsmithError(
            f"diffusers finds none of the pipeline's components among the checkpoint's tensors, such as "
            f"{listing(outline, 3)}. Give the folder of a pipeline, or a file that from_single_file opens."
        )
    loader.require_components({name.partition(".")[0] for name in converted})
    return converted


def proposed_configuration(outline: Outline) -> str:
    """The URL of the pipeline that diffusers takes such a file for."""
    return f"hf://{internals.repository_for(without_values(outline))}"


def without_values(outline: Outline) -> dict[str, torch.Tensor]:
    return {
        name: torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
        for name, (dtype, shape) in outline.items()
    }


class _ViewFollower(CallWatcher):
    """Knows for a storage the stored tensor that it is, or else the views that were joined into it."""

    def __init__(self) -> None:
        super().__init__()
        self.origins: Labels[str | None] = Labels(None, by_storage=True)
        self._joined: Labels[list[View]] = Labels([], by_storage=True)

    def handle(self, call: TorchCall) -> Any:
        first = call.args[0] if call.args else None
        if call.name in _KEEP_THE_VALUES and isinstance(first, torch.Tensor) and first.is_meta:
            return first
        result = call.run()
        if call.name == "cat" and isinstance(first, list | tuple):
            is_along_rows = all(part.shape[1:] == result.shape[1:] for part in first)
            if is_along_rows and all(map(self._views, first)):
                self._joined[result] = [view for part in first for view in self._views(part)]
        elif writes_in_place(call.name) and call.name != "requires_grad_" and isinstance(first, torch.Tensor):
            # Its values are no longer the stored ones.
            self.origins[first], self._joined[first] = None, []
        return result

    def converted(self, tensor: torch.Tensor) -> Converted | None:
        """None for a tensor that the library has left empty, or has computed from stored ones."""
        shape = tuple(tensor.shape)
        if not tensor.is_meta:
            if not tensor.is_floating_point():
                return None
            return Converted(shape, float32s=tensor.detach().float().numpy().astype("<f4").tobytes())
        views = self._views(tensor)
        return Converted(shape, views) if views else None

    def _views(self, tensor: torch.Tensor) -> list[View]:
        if stored := self.origins[tensor]:
            offset = int(tensor.storage_offset())
            return [View(stored, offset, tuple(tensor.shape), tensor.stride(), tensor.is_contiguous())]
        is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
        return self._joined[tensor] if is_whole else []
