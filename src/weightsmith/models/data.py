"""Real samples for inputs and calibration: arrays, images, or what a function returns."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from weightsmith.errors import WeightsmithError, listing, missing_extra
from weightsmith.models.code_watch import watch
from weightsmith.models.targets import instantiate, user_code
from weightsmith.schema.base import Data
from weightsmith.schema.model import Images
from weightsmith.storage.paths import expand
from weightsmith.tensors.tensor import Array


def load_data(data: Data, name: str, root: Path) -> Array:
    """The samples for the input `name`, along the first axis."""
    if isinstance(data, str):
        samples = load_array(data, name, root)
    elif "_target_" in data:
        with watch.separately(), user_code(f"the data of '{name}'"):
            made = instantiate(data, f"the data of '{name}'")
            samples = np.asarray(made.detach() if hasattr(made, "detach") else made)
    else:
        samples = _load_images(msgspec.convert(data, Images), root)
    if samples.dtype.kind not in "fiub" or samples.ndim == 0 or samples.size == 0:
        raise WeightsmithError(
            f"the data of '{name}' must be an array of numbers with samples along its first axis, "
            f"not {samples.dtype} {list(samples.shape)}"
        )
    if samples.dtype.kind == "f" and np.isnan(samples).any():
        raise WeightsmithError(f"the data of '{name}' holds NaN")
    return samples.astype(samples.dtype.newbyteorder("="), copy=False)


def load_array(path: str, name: str, root: Path) -> Array:
    """A .npy file's array, or a .npz file's only one, or else the one called `name`."""
    try:
        loaded = np.load(root / path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            if name not in loaded and len(loaded.files) != 1:
                raise WeightsmithError(
                    f"{path} holds the arrays {listing(loaded.files)}, and none is named '{name}'"
                )
            return np.asarray(loaded[name if name in loaded else loaded.files[0]])
    except WeightsmithError:
        raise
    except Exception as error:
        raise WeightsmithError(f"{path} can't be read as a .npy or .npz file of numbers: {error}") from error


def _load_images(spec: Images, root: Path) -> Array:
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise missing_extra("reading images", "pillow", "images") from None
    files = expand(spec.images, root)
    if not files:
        raise WeightsmithError(f"images: '{spec.images}' matches no file")
    if not {len(spec.mean), len(spec.std)} <= {1, 3} or 0 in spec.std:
        raise WeightsmithError("images: mean and std take one number or three, and std can't be 0")
    pictures: list[Array] = []
    for file in files:
        try:
            with Image.open(root / file) as opened:
                image: Any = ImageOps.exif_transpose(opened)
                # Converting would clip 16-bit grey to white.
                if image.mode.startswith("I;16") or (image.mode == "I" and opened.format in ("PNG", "PPM")):
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                image = image.convert("RGB")
        except OSError as error:
            raise WeightsmithError(f"{file} can't be read as an image: {error}") from error
        if spec.resize:
            scale = spec.resize / min(image.size)
            size = [max(spec.resize, int(side * scale)) for side in image.size]
            image = image.resize(size, Image.Resampling.BILINEAR)
        if spec.crop:
            left, top = (round((side - spec.crop) / 2) for side in image.size)
            image = image.crop((left, top, left + spec.crop, top + spec.crop))
        pictures.append(np.asarray(image, np.float32) / 255)
        if pictures[-1].shape != pictures[0].shape:
            raise WeightsmithError(f"{file} and {files[0]} differ in size: set resize and crop")
    normalised = (np.stack(pictures) - np.array(spec.mean, np.float32)) / np.array(spec.std, np.float32)
    return np.ascontiguousarray(normalised.transpose(0, 3, 1, 2))
