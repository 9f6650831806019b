"""Samples for a model that takes one batch of images."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from weightsmith.models.batches import Batches, Shapes
from weightsmith.models.data import open_image
from weightsmith.models.inputs import Tensors
from weightsmith.models.kinds.samples import sample_files
from weightsmith.schema.kind import SampleFiles

_MADE_UP = 8

# From an image of Pillow's, and the height and width that the input has, to that input.
Preprocess = Callable[[Any, tuple[int, int]], torch.Tensor]


class Pictures(Batches):
    """Without samples, the images are noise, which goes through the same preprocessing."""

    def __init__(self, name: str, samples: SampleFiles | None, root: Path, preprocess: Preprocess) -> None:
        self._name, self._root, self._preprocess = name, root, preprocess
        self.files = sample_files(samples, "images", root)
        self.count, self.is_real = len(self.files) or _MADE_UP, bool(self.files)

    def make(self, rows: Sequence[int], shapes: Shapes) -> Tensors:
        channels, height, width = shapes[self._name][-3:]
        images = [self._image(row, height, width).convert("L" if channels == 1 else "RGB") for row in rows]
        return {self._name: torch.stack([self._preprocess(image, (height, width)) for image in images])}

    def _image(self, row: int, height: int, width: int) -> Any:
        if self.is_real:
            return open_image(self.files[row], self._root)
        from PIL import Image

        return Image.fromarray(
            np.random.RandomState(row).randint(256, size=(height, width, 3), dtype=np.uint8)
        )
