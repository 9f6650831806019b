"""Images and sounds as a model's first input, through its own processor."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from weightsmith.errors import WeightsmithError
from weightsmith.models.audio import MOST_SECONDS, read_sound
from weightsmith.models.data import open_image
from weightsmith.models.inputs import Tensors
from weightsmith.models.kinds.base import NoSignatureError, Shapes
from weightsmith.models.kinds.pictures import CLEAR_PICTURES, PICTURES, picture
from weightsmith.models.kinds.sounds import SOUNDS, sound
from weightsmith.models.kinds.transformers import generation
from weightsmith.models.kinds.transformers.loading import PretrainedLoader
from weightsmith.models.kinds.transformers.preprocessing import (
    BATCH,
    BATCH_SIZES,
    SEQUENCE,
    EncodedBatches,
    missing_processor,
)
from weightsmith.schema.dims import DimSpec
from weightsmith.schema.kind import FROM_KIND
from weightsmith.schema.model import Input

_PIXELS = "pixel_values"


class MediaBatches(EncodedBatches):
    """The user's images or sounds, through the model's processor."""

    def __init__(
        self,
        name: str,
        axes: Sequence[int | str],
        sizes: dict[str, tuple[int, ...]],
        sources: Sequence[str],
        process: Callable[[str], torch.Tensor],
    ) -> None:
        """`axes` are one sample's, `sizes` those to check its named axes at, and `process` reads a source."""
        self._name = name
        self._axes = axes
        self._sizes = sizes
        self.files = () if self.is_synthetic else sources
        self.count = len(sources)
        self._sample = lru_cache(maxsize=8)(lambda row: process(sources[row]))

    def inputs(self) -> dict[str, Input]:
        return {self._name: Input((BATCH, *self._axes), data=FROM_KIND)}

    def dims(self) -> dict[str, DimSpec]:
        return {BATCH: BATCH_SIZES, **self._sizes}

    def shapes(self, rows: Sequence[int]) -> Shapes:
        sizes_by_axis = zip(*(self._sample(row).shape for row in rows), strict=True)
        return {self._name: (len(rows), *map(max, sizes_by_axis))}

    def make(self, rows: Sequence[int], shapes: Shapes) -> Tensors:
        shape = shapes[self._name][1:]
        return {self._name: torch.stack([self._fit(self._sample(row), shape) for row in rows])}

    def _fit(self, sample: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        return pad_or_crop(sample, shape)


class BuiltInPictures(MediaBatches):
    """Our own pictures. They are stretched to any size, since padding would show little of the model."""

    is_synthetic = True

    def shapes(self, rows: Sequence[int]) -> Shapes:
        # A square that holds both a wide and a tall one could take several times the memory.
        return {self._name: (len(rows), *self._sample(rows[0]).shape)}

    def _fit(self, sample: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        return _stretch(sample, shape)


class BuiltInSounds(MediaBatches):
    """Our own sounds. They are repeated to any length, since padding would show little of the model."""

    is_synthetic = True

    def drop_unanswered_silence(self, module: Any) -> None:
        """Leave out the silence if it gives NaN, as it does where a sound is divided by its loudness."""
        silence = SOUNDS.index("silence")
        try:
            with np.errstate(all="ignore"):
                inputs = self.make([silence], self.shapes([silence]))
            if module.config.is_encoder_decoder:
                result = generation.encode(module, **inputs)
            else:
                result = module(**inputs)
            outputs = [value for value in result.values() if isinstance(value, torch.Tensor)]
            has_answer = all(tensor.isfinite().all() for tensor in (*inputs.values(), *outputs))
        except Exception:
            # The model may refuse silence. Any other fault shows on the other sounds too.
            has_answer = False
        if not has_answer:
            self.count = silence

    def _fit(self, sample: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        return repeat_or_crop(sample, shape)


def _resampled(
    tensor: torch.Tensor, shape: Sequence[int], positions: Callable[[int, int], torch.Tensor]
) -> torch.Tensor:
    """The tensor in this shape. `positions` picks an axis's elements, from its size and the wanted one."""
    # A recipe's own input may have more axes, such as a video's frames.
    tensor = tensor.reshape((1,) * (len(shape) - tensor.ndim) + tensor.shape)
    for axis, (size, wanted) in enumerate(zip(tensor.shape, shape, strict=False)):
        if size != wanted:
            tensor = tensor.index_select(axis, positions(size, wanted))
    return tensor


def _stretch(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Resize by picking the nearest elements, which gives the same bits on every machine."""
    return _resampled(tensor, shape, lambda size, wanted: torch.arange(wanted) * size // wanted)


def repeat_or_crop(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Crop each axis, or fill it by starting again."""
    return _resampled(tensor, shape, lambda size, wanted: torch.arange(wanted) % size)


def pad_or_crop(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Crop each axis or pad it with zeros at its end, as the library's processors pad a batch."""
    # torch takes the margins before and after each axis, from the last axis to the first.
    margins = []
    for size, wanted in zip(reversed(tensor.shape), reversed(shape), strict=True):
        margins += [0, wanted - size]
    return torch.nn.functional.pad(tensor, margins)


def image_batches(module: Any, loader: PretrainedLoader, files: list[str], root: Path) -> MediaBatches:
    """The height and width are dynamic if the processor gives a wide and a tall image different shapes."""
    config = module.config
    pictures = _pictures_for(module, loader)
    try:
        processor = loader.image_processor
    except WeightsmithError:
        # It may need torchvision. Our pictures can do without it, but the input's size must be certain.
        size = loader.stated_image_size()
        if files or size is None:
            raise
        return _unprocessed_pictures((_configured_image_shape(config)[0], *size), pictures)
    if processor is None:
        if files:
            raise missing_processor("image processor")
        return _unprocessed_pictures(_configured_image_shape(config), pictures)

    def process(image: Any) -> torch.Tensor:
        return torch.as_tensor(processor(images=image, return_tensors="pt")["pixel_values"][0]).float()

    wide = process(np.zeros((240, 320, 3), np.uint8)).shape
    tall = process(np.zeros((320, 240, 3), np.uint8)).shape
    axes: tuple[int | str, ...] = tuple(wide)
    sizes: dict[str, tuple[int, ...]] = {}
    if wide != tall:
        axes = (wide[0], "height", "width")
        sizes = {"height": (256, 320, 192), "width": (320, 224, 256)}
    if files:
        return MediaBatches(_PIXELS, axes, sizes, files, lambda file: process(open_image(file, root)))
    return BuiltInPictures(_PIXELS, axes, sizes, pictures, lambda name: process(picture(name)))


def _pictures_for(module: Any, loader: PretrainedLoader) -> Sequence[str]:
    """In a blank picture a detector's queries have nothing to attend to, so rounding moves their boxes."""
    if loader.task_of(module) == "object-detection":
        return CLEAR_PICTURES
    return PICTURES


def _unprocessed_pictures(shape: tuple[int, ...], pictures: Sequence[str]) -> MediaBatches:
    """Our pictures with values from -1 to 1, as most processors scale them."""

    def scale(name: str) -> torch.Tensor:
        pixels = torch.from_numpy(picture(name)).permute(2, 0, 1) / 127.5 - 1
        return _stretch(pixels, shape)

    return BuiltInPictures(_PIXELS, shape, {}, pictures, scale)


def _configured_image_shape(config: Any) -> tuple[int, ...]:
    config = getattr(config, "encoder", None) or getattr(config, "vision_config", None) or config
    channels = getattr(config, "num_channels", 3)
    size = getattr(config, "image_size", None) or 224
    if isinstance(size, int):
        return channels, size, size
    return (channels, *size)


def sound_batches(name: str, config: Any, extractor: Any, files: list[str], root: Path) -> MediaBatches:
    """An axis is dynamic if sounds of different lengths give it different sizes."""
    if extractor is None and files:
        raise missing_processor("feature extractor")
    rate = getattr(extractor, "sampling_rate", 16_000)

    def process(wave: Any) -> torch.Tensor:
        return torch.as_tensor(extractor(wave, sampling_rate=rate, return_tensors="pt")[name][0]).float()

    def process_file(file: str) -> torch.Tensor:
        return process(read_sound(file, root, rate, length=rate * MOST_SECONDS)[0].copy())

    lengths = (rate, rate // 2, rate * 3 // 2)
    if extractor is not None:
        shapes = [tuple(process(np.sin(np.arange(length, dtype=np.float32))).shape) for length in lengths]
    elif name == "input_values":
        shapes = [(length,) for length in lengths]
    elif hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        shapes = [(config.num_mel_bins, 2 * config.max_source_positions)]
    else:
        raise NoSignatureError(
            "the shape of its input is not known without its feature extractor. Name a folder or URL that "
            "has one under kind.files, or write `inputs` and `outputs` in the recipe."
        )
    axes: list[int | str] = []
    sizes: dict[str, tuple[int, ...]] = {}
    for axis_sizes in zip(*shapes, strict=True):
        if len(set(axis_sizes)) == 1:
            axes.append(axis_sizes[0])
        else:
            axes.append(SEQUENCE)
            sizes.setdefault(SEQUENCE, axis_sizes)

    def process_built_in(title: str) -> torch.Tensor:
        wave = sound(title, rate).astype(np.float32) / 32768
        if extractor is not None:
            return process(wave)
        if name == "input_values":
            return torch.from_numpy(wave)
        return _stretch(_log_spectrogram(wave), shapes[0])

    if not files:
        return BuiltInSounds(name, axes, sizes, SOUNDS, process_built_in)
    batches = MediaBatches(name, axes, sizes, files, process_file)
    batches.most = 64
    return batches


def _log_spectrogram(wave: Any) -> torch.Tensor:
    """Frequencies by frames, from about -1.5 to 1.5. It stands in for the features of Whisper's extractor."""
    window = torch.hann_window(400, dtype=torch.float64)
    spectrum = torch.stft(torch.from_numpy(wave).double(), 400, 160, window=window, return_complex=True)
    levels = spectrum.abs().square().clamp(min=1e-10).log10() / 4 + 1
    # Coarse steps hide how each machine's FFT rounds.
    return (levels * 64).round().float() / 64
