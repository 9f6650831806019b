"""The texts, images and sounds that the key `samples` names, and batches for a model that takes images."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from weightsmith.errors import WeightsmithError
from weightsmith.models.data import media_files, open_image
from weightsmith.models.inputs import Tensors
from weightsmith.models.kinds.base import Batches, Shapes
from weightsmith.models.kinds.pictures import PICTURES, picture
from weightsmith.models.kinds.tables import TABLE_SUFFIXES, read_table, read_text
from weightsmith.schema.kind import SampleFiles

Medium = Literal["text", "images", "audio"]

# From an image of Pillow's, and the height and width that the input has, to that input.
Preprocess = Callable[[Any, tuple[int, int]], torch.Tensor]


class ImageBatches(Batches):
    """For a model that takes one batch of images. Without samples, it gets the built-in pictures."""

    def __init__(self, name: str, samples: SampleFiles | None, root: Path, preprocess: Preprocess) -> None:
        self._name = name
        self._root = root
        self._preprocess = preprocess
        self.files = sample_files(samples, "images", root)
        self.count = len(self.files) or len(PICTURES)
        self.is_synthetic = not self.files

    def make(self, rows: Sequence[int], shapes: Shapes) -> Tensors:
        channels, height, width = shapes[self._name][-3:]
        mode = "L" if channels == 1 else "RGB"
        images = [self._image(row, height, width).convert(mode) for row in rows]
        return {self._name: torch.stack([self._preprocess(image, (height, width)) for image in images])}

    def _image(self, row: int, height: int, width: int) -> Any:
        if self.files:
            return open_image(self.files[row], self._root)
        from PIL import Image

        # At the input's own size, so that a letterbox adds no bars.
        return Image.fromarray(picture(PICTURES[row])).resize((width, height), Image.Resampling.BILINEAR)


def sample_files(samples: SampleFiles | None, medium: Medium, root: Path) -> list[str]:
    """The image or sound files that `samples` names."""
    if samples is None:
        return []
    return media_files(_sample_path(samples, medium), f"samples.{medium}", root)


def read_texts(samples: SampleFiles | None, root: Path) -> list[tuple[str, ...]]:
    """Each sample's text, or its pair of texts."""
    if samples is None:
        return []
    path = _sample_path(samples, "text")
    if samples.column:
        texts = _texts_in_columns(path, samples.column, root)
    elif path.lower().endswith(TABLE_SUFFIXES):
        raise WeightsmithError(f"samples: {path} is a table, so say with `column` where its text is")
    else:
        texts = [(line.strip(),) for line in read_text(path, root).split("\n") if line.strip()]
    if not any(any(sample) for sample in texts):
        raise WeightsmithError(f"samples.text: {path} holds no samples")
    return texts


def _sample_path(samples: SampleFiles, medium: Medium) -> str:
    """The recipe's path or glob for the medium that the model takes."""
    path: str | None = getattr(samples, medium)
    if path is None:
        raise WeightsmithError(f"samples: this model takes {medium}, so write `samples: {{{medium}: ...}}`")
    return path


def _texts_in_columns(path: str, names: Sequence[str], root: Path) -> list[tuple[str, ...]]:
    table = read_table(path, root, names)
    columns = []
    for name in names:
        cells = table.column(name, "samples.column")
        for place, cell in cells.items():
            if not isinstance(cell, str | int | float):
                raise WeightsmithError(f"samples.column: {place} of {path} has no text for '{name}'")
        columns.append([str(cell) for cell in cells.values()])
    return list(zip(*columns, strict=True))
