"""`calibration_method`: narrower ranges than the least and greatest value seen, so that steps are finer.

onnxruntime's own methods keep every activation of every sample in memory. Here only histograms are kept.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.runtime import open_session
from weightsmith.tensors.tensor import Array

Range = tuple[float, float]

_BINS = 2048
_PERCENTILE = 99.999


def narrowed(
    ranges: Mapping[str, Range], method: str, source: Path, feeds: Iterable[dict[str, Any]], threads: int
) -> dict[str, Range]:
    """The new ranges of the activations of the model at `source`. Its outputs are never clipped."""
    model = files.load(source)
    outputs = {value.name for value in model.graph.outputs}
    peaks = {name: max(-low, high) for name, (low, high) in ranges.items() if name not in outputs}
    peaks = {name: peak for name, peak in peaks.items() if 0 < peak < np.inf}
    counts = _histograms(model, peaks, source.with_name("activations.onnx"), feeds, threads)
    found = {}
    for name, peak in peaks.items():
        low, high = ranges[name]
        bins = percentile(counts[name]) if method == "percentile" else least_divergence(counts[name], low < 0)
        limit = peak * bins / _BINS
        found[name] = max(low, -limit), min(high, limit)
    return found


def percentile(counts: Array) -> int:
    """How many of the histogram's bins to keep."""
    return int(np.searchsorted(np.cumsum(counts), counts.sum() * _PERCENTILE / 100)) + 1


def least_divergence(counts: Array, is_signed: bool) -> int:
    """The number of bins for which clipping and rounding change the distribution least."""
    levels = 128 if is_signed else 256
    # A value that repeats, as a plain background gives, would make any rounding of it look costly.
    padded = np.pad(counts, 2, mode="reflect")
    usual = np.median(np.lib.stride_tricks.sliding_window_view(padded, 5), axis=1)
    counts = np.minimum(counts, 2 * usual + 8)

    def divergence(bins: int) -> float:
        kept = counts[:bins]
        clipped = np.append(kept[:-1], counts[bins - 1 :].sum())
        level, used = np.arange(bins) * levels // bins, clipped > 0
        rounded = (np.bincount(level, kept) / np.maximum(np.bincount(level, used), 1))[level]
        p, q = clipped[used], np.maximum(rounded[used], 0.1)
        return float((p * np.log(p / q)).sum())

    return min(range(_BINS, levels - 1, -16), key=divergence)


def _histograms(
    model: ir.Model, peaks: Mapping[str, float], path: Path, feeds: Iterable[dict[str, Any]], threads: int
) -> dict[str, Array]:
    """Of magnitudes. Zero is left out, since every range holds it exactly."""
    computed = [value for node in model.graph for value in node.outputs if value.name in peaks]
    model.graph.outputs.extend(computed)
    files.save(model, path)
    session = open_session(path, threads, optimize=False)
    names = [port.name for port in session.get_outputs()]
    counts: dict[str, Array] = {name: np.zeros(_BINS) for name in peaks}
    for feed in feeds:
        values = feed | dict(zip(names, session.run(None, feed), strict=True))
        for name, peak in peaks.items():
            sizes = torch.from_numpy(np.abs(values[name]).reshape(-1))
            counts[name] += torch.histc(sizes, _BINS, peak * 1e-9, peak).numpy()
    return counts
