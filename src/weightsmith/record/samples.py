"""The values of a recipe's inputs: the script's real ones as sample files, and a description of the rest."""

import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from weightsmith.record.arguments import Tensors
from weightsmith.record.axes import Axes, fits
from weightsmith.record.events import DRAW_HEAD
from weightsmith.record.snapshots import fingerprint

_MOST_SAMPLES = 64
# No real input is larger, and the bytes of uninitialised memory often are.
_LARGEST = 1e20


class Samples:
    """Tells real inputs from made-up ones, and collects their files."""

    def __init__(self, draws: Sequence[tuple[int, list[float]]], root: Path, folder: str) -> None:
        self.files: dict[str, bytes] = {}
        self._draws = draws
        self._root = root
        self._folder = folder

    def keys(
        self, calls: list[Tensors], axes: Axes, sizes: Mapping[str, int], fed: Collection[str]
    ) -> dict[str, dict[str, Any]]:
        """Each input's `data`, `fill` or `range`. The first call is the example, and `fed` are its state."""
        real = [each for each in calls if self._is_real(each, fed) and fits(each, calls[0], axes)]
        # A benchmark repeats its input.
        distinct = {tuple(map(fingerprint, each.values())): each for each in _of_one_size(real, axes)}
        keys: dict[str, dict[str, Any]] = {}
        for name, example in calls[0].items():
            seen = [each[name] for each in distinct.values()]
            if name in fed:
                keys[name] = {"fill": 0}
            elif seen and not self._is_noise(seen[0]) and has_content(seen):
                keys[name] = {"data": self._stored(name, seen, is_batch=0 in axes.get(name, {}))}
            else:
                keys[name] = _made_up([each[name] for each in calls], sizes, self._is_noise(example))
        return keys

    def _is_real(self, tensors: Tensors, fed: Collection[str]) -> bool:
        """Whether the call has an input that is neither made up nor state."""
        given = [tensor for name, tensor in tensors.items() if name not in fed and has_content([tensor])]
        return any(not self._is_noise(tensor) for tensor in given)

    def _is_noise(self, tensor: torch.Tensor) -> bool:
        """Whether the script drew it at random. It may have scaled or cast it since."""
        if is_uninitialised(tensor):
            return True
        head = tensor.reshape(-1)[:DRAW_HEAD].double().numpy()
        for size, values in self._draws:
            drawn = np.array(values, dtype=np.complex128).real
            if size != tensor.numel():
                continue
            if np.allclose(drawn, head, rtol=1e-2):
                return True
            if size > 3 and drawn.std() and head.std() and abs(np.corrcoef(drawn, head)[0, 1]) > 0.999:
                return True
        return False

    def _stored(self, name: str, tensors: list[torch.Tensor], is_batch: bool) -> str:
        """Keep the samples, and return their path. Without a batch axis each call's input is one sample."""
        if tensors[0].dim() and (is_batch or len(tensors[0]) == 1):
            samples = torch.cat(tensors)
        else:
            samples = torch.stack(tensors)
        file = io.BytesIO()
        np.save(file, widened(samples[:_MOST_SAMPLES]).numpy())
        stem = re.sub(r"[^\w.-]", "_", name)
        for number in itertools.count(1):
            path = f"{self._folder}/{stem}{f'_{number}' if number > 1 else ''}.npy"
            # An earlier recording may have left other samples under this name.
            existing = self._root / path
            if existing.is_file() and existing.read_bytes() != file.getvalue():
                continue
            if self.files.setdefault(path, file.getvalue()) == file.getvalue():
                break
        return path


def widened(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype in (torch.float16, torch.bfloat16):
        return tensor.float()
    return tensor


def is_uninitialised(tensor: torch.Tensor) -> bool:
    """Whether it holds what `torch.empty` leaves: NaN, or huge or subnormal numbers beside zeros."""
    if not tensor.is_floating_point():
        return False
    if tensor.isnan().any():
        return True
    # An additive mask has the most negative number, or infinity.
    sizes = tensor[tensor > torch.finfo(tensor.dtype).min].double().abs()
    is_subnormal = sizes.any() and sizes.max() < torch.finfo(torch.float32).tiny
    return bool(is_subnormal or (sizes > _LARGEST).any())


def is_constant(tensor: torch.Tensor) -> bool:
    return not tensor.numel() or bool((tensor == tensor.reshape(-1)[0]).all())


def has_content(tensors: list[torch.Tensor]) -> bool:
    """Whether they are more than one number, as zeros and a mask of ones are not."""
    return not is_constant(torch.cat([tensor.reshape(-1) for tensor in tensors]))


def _made_up(tensors: list[torch.Tensor], sizes: Mapping[str, int], is_noise: bool) -> dict[str, Any]:
    """The keys that give values like these."""
    values = torch.cat([tensor.reshape(-1) for tensor in tensors]).double()
    if not values.numel() or not values.isfinite().all() or is_uninitialised(tensors[0]):
        return {}
    low, high = values.min().item(), values.max().item()
    is_float = tensors[0].is_floating_point()
    if low == high and not (is_noise and is_float):
        # A length goes with its axis.
        lengths = [
            dim for dim, size in sizes.items() if size == low > 1 and not is_float and tensors[0].dim() < 2
        ]
        if len(lengths) == 1:
            return {"fill": lengths[0]}
        return {"fill": int(low) if low == int(low) else low}
    if not is_float:
        return {"range": [int(low), int(high) + 1]}
    if low >= 0:
        return {"range": [0, int(np.ceil(high))]}
    return {}


def _of_one_size(calls: list[Tensors], axes: Axes) -> list[Tensors]:
    """The calls whose inputs fit in one array each.

    A model's only input is cropped to its smallest size. With others, such as lengths, that could be wrong.
    """

    def sample_shapes(tensors: Tensors) -> tuple[Any, ...]:
        return tuple(tensor.shape[0 in axes.get(name, {}) :] for name, tensor in tensors.items())

    shapes = Counter(map(sample_shapes, calls))
    if len(shapes) < 2:
        return calls
    if len(calls[0]) > 1:
        return [each for each in calls if sample_shapes(each) == shapes.most_common(1)[0][0]]
    smallest = map(min, zip(*(shape for (shape,) in shapes), strict=True))
    window: Any = (..., *map(slice, smallest))
    return [{name: tensor[window] for name, tensor in each.items()} for each in calls]
