"""While a model is exported, `torch.stft` and `torch.istft` are computed from real tensors.

The TorchScript exporter has neither the inverse nor complex numbers, and dynamo writes an invalid graph for
the inverse. Here each is a product with the Fourier basis, which every opset and runtime has. The graph
computes that basis from one period of a cosine and a sine, so the file stays small.

Each function has the signature of the one that it stands for. complex_ops.py says how they are called.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from weightsmith.formats.onnx.complex_ops import Pair, RealArithmetic
from weightsmith.models.runner import ModelRunner
from weightsmith.tensors.tensor import Array


def has_spectrograms(model: ModelRunner) -> bool:
    """Whether a call of the model computes either transform."""
    listener = _Listener()
    with listener:
        model.run(model.example().inputs)
    return listener.has_transform


class _Listener(TorchFunctionMode):
    has_transform = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.stft, torch.istft, Tensor.stft, Tensor.istft):
            self.has_transform = True
        return function(*args, **(kwargs or {}))


def decomposing_spectrograms() -> RealArithmetic:
    """In the block, both transforms, their windows and the complex numbers around them use real operators."""
    return RealArithmetic(
        {
            torch.stft: _stft,
            Tensor.stft: _stft,
            torch.istft: _istft,
            Tensor.istft: _istft,
            torch.hann_window: partial(_window, np.hanning),
            torch.hamming_window: partial(_window, np.hamming),
            torch.blackman_window: partial(_window, np.blackman),
            torch.bartlett_window: partial(_window, np.bartlett),
            torch.kaiser_window: _kaiser_window,
        }
    )


def _stft(
    input: Tensor | Pair,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | Pair | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor | Pair | None:
    if isinstance(input, Pair) or isinstance(window, Pair) or align_to_window:
        return None
    n_fft = int(n_fft)
    hop = int(hop_length or n_fft // 4)
    signal = input if input.ndim == 2 else input.unsqueeze(0)
    if center:
        signal = functional.pad(signal.unsqueeze(1), [n_fft // 2, n_fft // 2], pad_mode).flatten(1)

    starts = torch.arange((signal.shape[1] - n_fft) // hop + 1) * hop
    frames = signal[:, torch.arange(n_fft).unsqueeze(1) + starts]
    frames = frames * _padded_window(window, win_length, n_fft, input.dtype)

    bins = n_fft if onesided is False else n_fft // 2 + 1
    basis = _fourier_basis(bins, frames.shape[1], n_fft, n_fft**-0.5 if normalized else 1, input.dtype)
    spectrum = Pair(basis.real @ frames, basis.imag @ frames)
    if input.ndim == 1:
        spectrum = spectrum.map(lambda part: part[0])
    if return_complex:
        return spectrum
    return spectrum.stacked()


def _istft(
    input: Pair,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | Pair | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor | Pair | None:
    if isinstance(window, Pair):
        return None
    n_fft = int(n_fft)
    hop = int(hop_length or n_fft // 4)
    dtype = input.real.dtype
    has_batch = input.real.ndim == 3
    spectrum = input if has_batch else input.map(lambda part: part.unsqueeze(0))
    if not return_complex:
        # torch ignores the upper half. Each bin that has a mirror image there counts twice.
        bins = n_fft // 2 + 1
        counts = torch.tensor([[1 if 2 * index % n_fft == 0 else 2] for index in range(bins)], dtype=dtype)
        spectrum = spectrum.map(lambda part: part[:, :bins] * counts)
    basis = _fourier_basis(
        n_fft, spectrum.real.shape[1], n_fft, n_fft**-0.5 if normalized else 1 / n_fft, dtype
    )
    weights = _padded_window(window, win_length, n_fft, dtype)

    def to_signal(frames: Tensor) -> Tensor:
        signal = _overlap_add(frames * weights, n_fft, hop)
        envelope = _overlap_add(torch.ones_like(frames[:1, :1]) * (weights * weights), n_fft, hop)
        # Trimmed first, since the envelope may be zero in what is left out.
        start = n_fft // 2 if center else 0
        end = -start if length is None and center else None
        signal, envelope = signal[:, start:end], envelope[:, start:end]
        if length is None:
            signal = signal / envelope
        else:
            signal = functional.pad(signal[:, :length] / envelope[:, :length], [0, length])[:, :length]
        return signal if has_batch else signal[0]

    # The inverse takes the conjugate of the basis.
    real = to_signal(basis.real @ spectrum.real + basis.imag @ spectrum.imag)
    if return_complex:
        return Pair(real, to_signal(basis.real @ spectrum.imag - basis.imag @ spectrum.real))
    return real


def _fourier_basis(rows: int, columns: int, n_fft: int, scale: float, dtype: torch.dtype) -> Pair:
    """The matrix of `scale * exp(-2j * pi * row * column / n_fft)`.

    `columns` must be a traced tensor's size. Otherwise the TorchScript exporter stores the whole matrix.
    """
    period = np.exp(-2j * np.pi * np.arange(n_fft) / n_fft)
    # The last bin must have no imaginary part at all, or its angle would flip between pi and -pi.
    period = scale * period.round(15)
    steps = torch.arange(rows).unsqueeze(1) * torch.arange(columns)
    positions = torch.fmod(steps, n_fft)
    return Pair(_constant(period.real, dtype)[positions], _constant(period.imag, dtype)[positions])


def _overlap_add(frames: Tensor, n_fft: int, hop: int) -> Tensor:
    """Sum frames of the shape (batch, n_fft, count) into signals, each `hop` later than the last."""
    pieces = math.ceil(n_fft / hop)
    excess = pieces * hop - n_fft
    if excess:
        frames = functional.pad(frames, [0, 0, 0, excess])
    # A frame's piece at `index` falls on the first piece of the frame that many later.
    total = functional.pad(frames[:, :hop], [0, pieces - 1])
    for index in range(1, pieces):
        piece = frames[:, index * hop : (index + 1) * hop]
        total = total + functional.pad(piece, [index, pieces - 1 - index])
    signal = total.transpose(1, 2).flatten(1)
    return signal[:, :-excess] if excess else signal


def _padded_window(window: Tensor | None, win_length: int | None, n_fft: int, dtype: torch.dtype) -> Tensor:
    """The window as a column, in the middle of `n_fft` zeros."""
    size = int(win_length or n_fft)
    if window is None:
        window = torch.ones(size, dtype=dtype)
    if size < n_fft:
        before = (n_fft - size) // 2
        window = functional.pad(window, [before, n_fft - size - before])
    return window.to(dtype).unsqueeze(1)


def _window(
    symmetric: Callable[[int], Array],
    window_length: int,
    periodic: bool = True,
    *coefficients: float,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> Tensor | None:
    """A window as a constant. The exporters lack most of them, and ONNX's Hamming window is not torch's."""
    if (
        coefficients
        or {"alpha", "beta"} & set(options)
        or type(window_length) is not int
        or window_length < 2
    ):
        return None
    return _constant(symmetric(window_length + periodic)[:window_length], dtype or torch.get_default_dtype())


def _kaiser_window(
    window_length: int, periodic: bool = True, beta: float = 12.0, **options: Any
) -> Tensor | None:
    return _window(partial(np.kaiser, beta=beta), window_length, periodic, **options)


def _constant(array: Array, dtype: torch.dtype) -> Tensor:
    return torch.tensor(array.tolist(), dtype=dtype)
