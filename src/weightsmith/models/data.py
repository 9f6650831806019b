"""Real samples for inputs and calibration: arrays, images, or what a function returns."""

import math
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np

from weightsmith.errors import WeightsmithError, listing, missing_extra
from weightsmith.models.code_watch import watch
from weightsmith.models.targets import instantiate, user_code
from weightsmith.schema.base import Data
from weightsmith.schema.model import Images
from weightsmith.storage.paths import expand
from weightsmith.tensors.tensor import Array

# A file this small is read at once, which is faster than seeking in it for every batch.
_READ_WHOLE = 8_000_000


@dataclass(frozen=True)
class Samples:
    """Samples along the first axis. Only those that are asked for are read or decoded."""

    name: str
    shape: tuple[int, ...]
    # None for a kind's samples, which its `Batches` make.
    read: Callable[[Sequence[int]], Array] | None
    # For images, each one's file.
    files: Sequence[str] = ()

    def take(self, rows: Sequence[int]) -> Array:
        assert self.read is not None
        batch = self.read(rows) if rows else self.read([0])[:0]
        if batch.dtype.kind == "f" and np.isnan(batch).any():
            raise WeightsmithError(f"the data of '{self.name}' holds NaN")
        return batch.astype(batch.dtype.newbyteorder("="), copy=False)


def open_data(data: Data, name: str, root: Path) -> Samples:
    """The samples for the input `name`."""
    if isinstance(data, str):
        return _open_array(data, name, root)
    if "_target_" not in data:
        return _open_images(msgspec.convert(data, Images), name, root)
    with watch.separately(), user_code(f"the data of '{name}'"):
        made = instantiate(data, f"the data of '{name}'")
        return samples_of(np.asarray(made.detach() if hasattr(made, "detach") else made), name)


def samples_of(array: Array, name: str) -> Samples:
    if array.dtype.kind not in "fiub" or array.ndim == 0 or array.size == 0:
        raise WeightsmithError(
            f"the data of '{name}' must be an array of numbers with samples along its first axis, "
            f"not {array.dtype} {list(array.shape)}"
        )
    return Samples(name, array.shape, lambda rows: array[list(rows)])


def load_array(path: str, name: str, root: Path) -> Array:
    """A .npy file's array, or a .npz file's only one, or else the one called `name`."""
    with _array_file(path, name, root) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


@contextmanager
def _array_file(path: str, name: str, root: Path) -> Iterator[IO[bytes]]:
    try:
        with open(root / path, "rb") as file:
            if file.peek(2)[:2] != b"PK":
                yield file
                return
            archive = zipfile.ZipFile(file)
            members = {member.removesuffix(".npy"): member for member in archive.namelist()}
            if name not in members and len(members) != 1:
                raise WeightsmithError(
                    f"{path} holds the arrays {listing(members)}, and none is named '{name}'"
                )
            yield archive.open(members.get(name) or next(iter(members.values())))
    except WeightsmithError:
        raise
    except Exception as error:
        raise WeightsmithError(f"{path} can't be read as a .npy or .npz file of numbers: {error}") from error


def _open_array(path: str, name: str, root: Path) -> Samples:
    with _array_file(path, name, root) as file:
        is_old = np.lib.format.read_magic(file) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = header(file)
        start = file.tell()
    if is_fortran or dtype.kind not in "fiub" or math.prod(shape) * dtype.itemsize <= _READ_WHOLE:
        return samples_of(load_array(path, name, root), name)
    size = math.prod(shape[1:]) * dtype.itemsize

    def reader() -> Any:
        # The file stays open, since a member of a .npz file can only be skipped through from its start.
        with _array_file(path, name, root) as file:
            batch = None
            while True:
                rows = yield batch
                batch = np.empty((len(rows), *shape[1:]), dtype)
                for place, row in enumerate(rows):
                    file.seek(start + row * size)
                    batch[place] = np.frombuffer(file.read(size), dtype).reshape(shape[1:])

    next(reading := reader())
    return Samples(name, shape, reading.send)


def _open_images(spec: Images, name: str, root: Path) -> Samples:
    files = expand(spec.images, root)
    if not files:
        raise WeightsmithError(f"images: '{spec.images}' matches no file")
    if not {len(spec.mean), len(spec.std)} <= {1, 3} or 0 in spec.std:
        raise WeightsmithError("images: mean and std take one number or three, and std can't be 0")
    first = _pixels(spec, files[0], root)

    def read(rows: Sequence[int]) -> Array:
        pictures = [_pixels(spec, files[row], root) if row else first for row in rows]
        for row, picture in zip(rows, pictures, strict=True):
            if picture.shape != first.shape:
                raise WeightsmithError(f"{files[row]} and {files[0]} differ in size: set resize and crop")
        normalised = (np.stack(pictures) - np.array(spec.mean, np.float32)) / np.array(spec.std, np.float32)
        return np.ascontiguousarray(normalised.transpose(0, 3, 1, 2))

    return Samples(name, (len(files), 3, *first.shape[:2]), read, files)


def open_image(file: str, root: Path) -> Any:
    """An upright RGB image of Pillow's."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise missing_extra("reading images", "pillow", "images") from None
    try:
        with Image.open(root / file) as opened:
            image: Any = ImageOps.exif_transpose(opened)
            # Converting would clip 16-bit grey to white.
            if image.mode.startswith("I;16") or (image.mode == "I" and opened.format in ("PNG", "PPM")):
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image.convert("RGB")
    except OSError as error:
        raise WeightsmithError(f"{file} can't be read as an image: {error}") from error


def _pixels(spec: Images, file: str, root: Path) -> Array:
    image = open_image(file, root)
    if spec.resize:
        from PIL.Image import Resampling

        scale = spec.resize / min(image.size)
        image = image.resize(
            [max(spec.resize, int(side * scale)) for side in image.size], Resampling.BILINEAR
        )
    if spec.crop:
        left, top = (round((side - spec.crop) / 2) for side in image.size)
        image = image.crop((left, top, left + spec.crop, top + spec.crop))
    return np.asarray(image, np.float32) / 255
