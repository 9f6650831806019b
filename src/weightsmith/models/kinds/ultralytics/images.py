"""Pictures as a YOLO model's input, in any number of channels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from ultralytics.data import augment
from ultralytics.utils import patches

from weightsmith.errors import WeightsmithError
from weightsmith.models.data import open_image
from weightsmith.models.inputs import Tensors
from weightsmith.models.kinds.base import Batches, Shapes
from weightsmith.models.kinds.pictures import PICTURES, picture
from weightsmith.models.kinds.samples import sample_files
from weightsmith.schema.kind import SampleFiles
from weightsmith.tensors.tensor import Array

# OpenCV's flag for reading a file with all its channels.
_ALL_CHANNELS = -1


class YoloBatches(Batches):
    """The recipe's images, or the built-in pictures: cropped for a classifier, and otherwise letterboxed."""

    def __init__(self, name: str, samples: SampleFiles | None, root: Path, task: str, steps: Any) -> None:
        """`steps` are a classifier's own transforms before their normalization, or None for the default."""
        self._name = name
        self._root = root
        self._task = task
        self._steps = steps
        self.files = sample_files(samples, "images", root)
        self.count = len(self.files) or len(PICTURES)
        self.is_synthetic = not self.files

    def make(self, rows: Sequence[int], shapes: Shapes) -> Tensors:
        channels, height, width = shapes[self._name][-3:]
        fit = self._crop if self._task == "classify" else _letterbox
        images = [fit(self._pixels(row, channels, height, width), (height, width)) for row in rows]
        return {self._name: torch.stack(images)}

    def _pixels(self, row: int, channels: int, height: int, width: int) -> Array:
        """One picture's bytes, with the axes height, width and channels."""
        if self.files and channels not in (1, 3):
            return self._read_bands(self.files[row], channels)
        if self.files:
            image = open_image(self.files[row], self._root)
        else:
            # At the input's own size, so that a letterbox adds no bars.
            image = Image.fromarray(picture(PICTURES[row])).resize((width, height), Image.Resampling.BILINEAR)
        if channels == 1:
            return np.atleast_3d(np.array(image.convert("L")))
        colours = np.array(image)
        # Each further set of three is shifted, so that no two channels are alike.
        bands = [np.roll(colours[..., band % 3], band // 3, axis=1) for band in range(channels)]
        return np.stack(bands, axis=-1)

    def _read_bands(self, file: str, channels: int) -> Array:
        """As `YOLO()` reads it: a TIFF's pages or an image's bands are the channels."""
        library: Any = patches
        pixels: Array | None = library.imread(str(self._root / file), _ALL_CHANNELS)
        if pixels is None:
            raise WeightsmithError(f"{file} can't be read as an image")
        if pixels.shape[-1] != channels:
            raise WeightsmithError(
                f"samples: the model takes {channels} channels, and {file} has {pixels.shape[-1]}. "
                "Name images like those that it was trained on, such as TIFFs with a page for each channel."
            )
        return pixels

    def _crop(self, pixels: Array, size: tuple[int, int]) -> torch.Tensor:
        library: Any = augment
        if pixels.shape[-1] != 3:
            # The library's transforms take a picture of Pillow's, so they get one channel at a time.
            transform = library.classify_transforms(size, mean=(0.0,), std=(1.0,))
            return torch.cat([transform(Image.fromarray(band)) for band in np.moveaxis(pixels, -1, 0)])
        image = Image.fromarray(pixels)
        if self._steps is not None:
            own = torch.as_tensor(self._steps(image))
            if own.shape == (3, *size):
                return own
        return torch.as_tensor(library.classify_transforms(size)(image))


def _letterbox(pixels: Array, size: tuple[int, int]) -> torch.Tensor:
    library: Any = augment
    boxed = library.LetterBox(size, auto=False)(image=pixels)
    return torch.from_numpy(np.atleast_3d(boxed)).permute(2, 0, 1).float() / 255
