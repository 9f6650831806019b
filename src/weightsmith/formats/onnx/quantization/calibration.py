"""`calibration_method`: clipping an activation's range to less than all that was seen, for a finer scale.

onnxruntime's own methods keep every activation of every sample in memory. Here only histograms are kept.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch

from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.runtime import Feed, open_session, run_by_name
from weightsmith.tensors.tensor import Array

# The least and the greatest value.
Range = tuple[float, float]

_BINS = 2048
_PERCENTILE = 99.999
# The entropy method tries every limit that is a multiple of this many bins.
_BINS_PER_STEP = 16


def clip_ranges(
    ranges: Mapping[str, Range], method: str, path: Path, feeds: Iterable[Feed], threads: int
) -> dict[str, Range]:
    """New ranges for the activations of the model at `path`. Its outputs are never clipped."""
    model = files.load(path)
    outputs = {value.name for value in model.graph.outputs}
    peaks = {}
    for name, (low, high) in ranges.items():
        peak = max(-low, high)
        if name not in outputs and 0 < peak < np.inf:
            peaks[name] = peak

    model.graph.outputs.extend(value for node in model.graph for value in node.outputs if value.name in peaks)
    exposed_path = path.with_name("activations.onnx")
    files.save(model, exposed_path)
    histograms = _histograms(exposed_path, peaks, feeds, threads)

    clipped = {}
    for name, peak in peaks.items():
        low, high = ranges[name]
        if method == "percentile":
            bins = bins_by_percentile(histograms[name])
        else:
            bins = bins_by_entropy(histograms[name], is_signed=low < 0)
        limit = peak * bins / _BINS
        clipped[name] = max(low, -limit), min(high, limit)
    return clipped


def bins_by_percentile(counts: Array) -> int:
    """How many of the histogram's first bins hold all but the largest 0.001% of the values."""
    return int(np.searchsorted(np.cumsum(counts), counts.sum() * _PERCENTILE / 100)) + 1


def bins_by_entropy(counts: Array, is_signed: bool) -> int:
    """How many of the histogram's first bins to keep, so that clipping and rounding change it least."""
    levels = 128 if is_signed else 256
    # Spikes are cut off. A value that repeats, as a plain background gives, would make rounding look costly.
    padded = np.pad(counts, 2, mode="reflect")
    local_median = np.median(np.lib.stride_tricks.sliding_window_view(padded, 5), axis=1)
    counts = np.minimum(counts, 2 * local_median + 8)
    candidates = range(_BINS, levels - 1, -_BINS_PER_STEP)
    return min(candidates, key=lambda bins: _kl_divergence(counts, bins, levels))


def _kl_divergence(counts: Array, bins: int, levels: int) -> float:
    """From the histogram clipped to its first `bins`, to those bins rounded to so many levels."""
    kept = counts[:bins]
    clipped = np.append(kept[:-1], counts[bins - 1 :].sum())
    is_used = clipped > 0
    level_of_bin = np.arange(bins) * levels // bins
    # Rounding spreads each level's count evenly over its used bins.
    mean_by_level = np.bincount(level_of_bin, kept) / np.maximum(np.bincount(level_of_bin, is_used), 1)
    p = clipped[is_used]
    q = np.maximum(mean_by_level[level_of_bin][is_used], 0.1)
    return float((p * np.log(p / q)).sum())


def _histograms(
    path: Path, peaks: Mapping[str, float], feeds: Iterable[Feed], threads: int
) -> dict[str, Array]:
    """Each named input's or output's magnitudes, up to its peak. Zero is left out, since it is exact."""
    session = open_session(path, threads, optimize=False)
    counts: dict[str, Array] = {name: np.zeros(_BINS) for name in peaks}
    for feed in feeds:
        values = feed | run_by_name(session, feed)
        for name, peak in peaks.items():
            magnitudes = torch.from_numpy(np.abs(values[name]).reshape(-1))
            counts[name] += torch.histc(magnitudes, _BINS, peak * 1e-9, peak).numpy()
    return counts
