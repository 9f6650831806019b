"""Sound files as samples: any rate, channels and length, in the layout that the input has."""

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from weightsmith.errors import WeightsmithError, missing_extra
from weightsmith.tensors.tensor import Array

# No sample is longer, unless the input's shape says so.
MOST_SECONDS = 30
# An axis up to this size may be that of the channels.
_MOST_CHANNELS = 32


def read_sound(file: str, root: Path, rate: int, channels: int = 1, length: int | None = None) -> Array:
    """A sound file as float32 of shape [channels, time], at this sampling rate, and of at most this length.

    One channel is the mean of the file's. A mono file gives each channel the same.
    """
    with _opened(file, root) as sound:
        file_rate = sound.samplerate
        # The resampler looks a little ahead.
        wanted = -1 if length is None else math.ceil(length * file_rate / rate) + file_rate
        frames = sound.read(wanted, dtype="float32", always_2d=True)
    if not len(frames):
        raise WeightsmithError(f"{file} holds no sound")
    if channels == 1:
        frames = frames.mean(axis=1, keepdims=True)
    elif frames.shape[1] not in (1, channels):
        raise WeightsmithError(f"{file} has {frames.shape[1]} channels, and the input takes {channels}")
    if file_rate != rate:
        try:
            import soxr
        except ImportError:
            raise missing_extra("reading sound", "soxr", "audio") from None
        frames = soxr.resample(frames, file_rate, rate)
    return np.asarray(np.broadcast_to(frames[:length], (len(frames[:length]), channels)).T)


class Clips:
    """The files as samples of one length for an input, which silence fills up.

    Each file gives one sample, from its start. For a stream, it gives one for each piece in turn.
    """

    def __init__(
        self,
        files: Sequence[str],
        root: Path,
        rate: int,
        axes: Sequence[int | str],
        example: Sequence[int],
        is_stream: bool,
    ) -> None:
        """`axes` are the input's shape as it is written, and `example` has their sizes."""
        self._root = root
        self._rate = rate
        # The first axis counts the samples, unless it is the only one.
        skipped = 1 if len(axes) > 1 else 0
        shape = list(example[skipped:])
        self.time_axis, self._channels = _layout(axes[skipped:], shape, axes)
        lengths = [_length_of(file, root, rate) for file in files]
        if isinstance(axes[skipped + self.time_axis], str) and not is_stream:
            # One long recording would turn all others into silence, mostly.
            longest = min(max(lengths), 2 * statistics.median_high(lengths), MOST_SECONDS * rate)
            shape[self.time_axis] = longest
        self.shape = tuple(shape)
        self._length = max(shape[self.time_axis], 1)
        # Each sample's file, and where it starts there.
        self.starts = [
            (file, start)
            for file, length in zip(files, lengths, strict=True)
            for start in range(0, length if is_stream else 1, self._length)
        ]
        self._most = None if is_stream else self._length
        self._sound = lru_cache(maxsize=8)(self._read_file)

    def read(self, rows: Sequence[int]) -> Array:
        """The samples at these rows, along the first axis."""
        batch = np.zeros((len(rows), self._channels, self._length), np.float32)
        for clip, row in zip(batch, rows, strict=True):
            file, start = self.starts[row]
            piece = self._sound(file)[:, start : start + self._length]
            clip[:, : piece.shape[1]] = piece
        if math.prod(self.shape[self.time_axis + 1 :]) > 1:
            batch = batch.transpose(0, 2, 1)
        return batch.reshape(len(rows), *self.shape)

    def _read_file(self, file: str) -> Array:
        return read_sound(file, self._root, self._rate, self._channels, self._most)


def _layout(axes: Sequence[int | str], sizes: list[int], written: Sequence[int | str]) -> tuple[int, int]:
    """The axis of time, which is the longest in one sample, and the number of channels."""
    time_axis = max(range(len(sizes)), key=lambda axis: (sizes[axis], isinstance(axes[axis], str)), default=0)
    others = [size for axis, size in enumerate(sizes) if axis != time_axis and size != 1]
    if not sizes or len(others) > 1 or math.prod(others) > _MOST_CHANNELS:
        raise WeightsmithError(
            f"audio gives waveforms, such as [batch, time] or [batch, channels, time], and the input is "
            f"{list(written)}. For a spectrogram, give `data` a function that computes it, or wrap the model "
            "with `prepare`."
        )
    return time_axis, math.prod(others)


def _length_of(file: str, root: Path, rate: int) -> int:
    with _opened(file, root) as sound:
        if not sound.frames:
            raise WeightsmithError(f"{file} holds no sound")
        return max(round(int(sound.frames) * rate / int(sound.samplerate)), 1)


@contextmanager
def _opened(file: str, root: Path) -> Iterator[Any]:
    try:
        import soundfile
    except ImportError:
        raise missing_extra("reading sound", "soundfile", "audio") from None
    try:
        with soundfile.SoundFile(root / file) as sound:
            yield sound
    except (soundfile.SoundFileError, TypeError) as error:
        # A TypeError is for a .raw file, which doesn't say what it holds.
        cause = getattr(error, "error_string", "")
        raise WeightsmithError(f"{file} can't be read as sound. {cause}") from error
