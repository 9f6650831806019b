"""Real samples for inputs and calibration: arrays, images, sounds, or what a function returns."""

import math
import zipfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

import msgspec
import numpy as np

from weightsmith.errors import WeightsmithError, listing, missing_extra
from weightsmith.models.audio import Clips
from weightsmith.models.targets import instantiate, user_code
from weightsmith.schema.base import Data
from weightsmith.schema.model import Audio, Images
from weightsmith.storage.paths import expand
from weightsmith.tensors.tensor import Array
from weightsmith.tracking.tracker import tracker

# A file this small is read at once, which is faster than seeking in it for every batch.
_READ_WHOLE = 8_000_000
# NumPy's letters for floats, integers, unsigned integers and booleans.
_NUMBER_KINDS = "fiub"


@dataclass(frozen=True)
class Samples:
    """Samples along the first axis. Only those that are asked for are read or decoded."""

    name: str
    shape: tuple[int, ...]
    # None for a kind's samples, which its `Batches` make.
    read: Callable[[Sequence[int]], Array] | None
    # For images and sounds, each one's file.
    files: Sequence[str] = ()
    # For sounds, the axis of `shape` that silence may lengthen.
    time_axis: int | None = None

    def take(self, rows: Sequence[int]) -> Array:
        """The samples at `rows`, in this machine's byte order."""
        assert self.read is not None
        # An empty batch gets its shape and dtype from the first sample.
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
    from weightsmith.models.cpu_only import cpu_only

    with tracker.separately(), cpu_only(), user_code(f"the data of '{name}'"):
        array = instantiate(data, f"the data of '{name}'")
        if hasattr(array, "detach"):
            array = array.detach()
        return samples_of(np.asarray(array), name)


def open_sounds(
    data: Data, name: str, root: Path, axes: Sequence[int | str], example: Sequence[int], is_stream: bool
) -> Samples:
    """As `open_data`, for the keys of `Audio`. For the other arguments, see `Clips`."""
    spec = msgspec.convert(data, Audio)
    clips = Clips(media_files(spec.audio, "audio", root), root, spec.rate, axes, example, is_stream)
    files = [file for file, _ in clips.starts]
    return Samples(name, (len(files), *clips.shape), clips.read, files, 1 + clips.time_axis)


def media_files(pattern: str, key: str, root: Path) -> list[str]:
    """The image or sound files, sorted. A file manager's hidden ones don't count."""
    files = [file for file in expand(pattern, root) if not PurePosixPath(file).name.startswith(".")]
    if not files:
        raise WeightsmithError(f"{key}: '{pattern}' matches no file")
    return files


def samples_of(array: Array, name: str) -> Samples:
    """The samples along the first axis of an array in memory."""
    if array.dtype.kind not in _NUMBER_KINDS or array.ndim == 0 or array.size == 0:
        raise WeightsmithError(
            f"the data of '{name}' must be an array of numbers with samples along its first axis, "
            f"not {array.dtype} {list(array.shape)}"
        )
    return Samples(name, array.shape, lambda rows: array[list(rows)])


def load_array(path: str, name: str, root: Path) -> Array:
    """A .npy file's array, or a .npz file's only one, or else the one called `name`."""
    with _array_file(path, name, root) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def open_image(file: str, root: Path) -> Any:
    """Read an image file as an RGB image of Pillow's, rotated as its EXIF data says."""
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


@contextmanager
def _array_file(path: str, name: str, root: Path) -> Iterator[IO[bytes]]:
    """Open a .npy file, or the member of a .npz file that `load_array` describes."""
    try:
        with open(root / path, "rb") as file:
            if file.peek(2)[:2] != b"PK":
                yield file
                return
            archive = zipfile.ZipFile(file)
            members = {member.removesuffix(".npy"): member for member in archive.namelist()}
            if name in members:
                member = members[name]
            elif len(members) == 1:
                (member,) = members.values()
            else:
                raise WeightsmithError(
                    f"{path} holds the arrays {listing(members)}, and none is named '{name}'"
                )
            yield archive.open(member)
    except WeightsmithError:
        raise
    except Exception as error:
        raise WeightsmithError(f"{path} can't be read as a .npy or .npz file of numbers: {error}") from error


def _open_array(path: str, name: str, root: Path) -> Samples:
    with _array_file(path, name, root) as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(file)
        start = file.tell()
    if is_fortran or dtype.kind not in _NUMBER_KINDS or math.prod(shape) * dtype.itemsize <= _READ_WHOLE:
        return samples_of(load_array(path, name, root), name)
    sample_bytes = math.prod(shape[1:]) * dtype.itemsize

    def read_batches() -> Generator[Any, Sequence[int], None]:
        """Answer each list of rows that is sent with their samples."""
        # The file stays open, since a member of a .npz file can only be skipped through from its start.
        with _array_file(path, name, root) as file:
            batch = None
            while True:
                rows = yield batch
                batch = np.empty((len(rows), *shape[1:]), dtype)
                for index, row in enumerate(rows):
                    file.seek(start + row * sample_bytes)
                    batch[index] = np.frombuffer(file.read(sample_bytes), dtype).reshape(shape[1:])

    reader = read_batches()
    next(reader)
    return Samples(name, shape, reader.send)


def _open_images(spec: Images, name: str, root: Path) -> Samples:
    files = media_files(spec.images, "images", root)
    if not {len(spec.mean), len(spec.std)} <= {1, 3} or 0 in spec.std:
        raise WeightsmithError("images: mean and std take one number or three, and std can't be 0")
    first = _pixels(spec, files[0], root)

    def read(rows: Sequence[int]) -> Array:
        images = []
        for row in rows:
            image = first if row == 0 else _pixels(spec, files[row], root)
            if image.shape != first.shape:
                raise WeightsmithError(f"{files[row]} and {files[0]} differ in size: set resize and crop")
            images.append(image)
        normalised = (np.stack(images) - np.array(spec.mean, np.float32)) / np.array(spec.std, np.float32)
        return np.ascontiguousarray(normalised.transpose(0, 3, 1, 2))

    return Samples(name, (len(files), 3, *first.shape[:2]), read, files)


def _pixels(spec: Images, file: str, root: Path) -> Array:
    """The image, resized and cropped, as height, width and channel from 0 to 1."""
    image = open_image(file, root)
    if spec.resize:
        from PIL.Image import Resampling

        scale = spec.resize / min(image.size)
        size = [max(spec.resize, int(side * scale)) for side in image.size]
        image = image.resize(size, Resampling.BILINEAR)
    if spec.crop:
        left, top = (round((side - spec.crop) / 2) for side in image.size)
        image = image.crop((left, top, left + spec.crop, top + spec.crop))
    return np.asarray(image, np.float32) / 255
