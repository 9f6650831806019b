"""A stand-in for tkDNN: NumPy only, reading files front to back as the engine's constructors do.

It imports nothing of Weightsmith's or torch's, and ignores the index's offsets.
"""

import json

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

EPS = np.float32(1e-5)


def windows(x, kernel, stride, padding, fill=0.0):
    padded = np.pad(x, [(0, 0), (0, 0), *((size, size) for size in padding)], constant_values=fill)
    return sliding_window_view(padded, kernel, axis=(2, 3))[:, :, :: stride[0], :: stride[1]]


def convolve(x, weight, stride, padding, groups):
    patches = np.split(windows(x, weight.shape[2:], stride, padding), groups, axis=1)
    results = [
        np.tensordot(part, filters, axes=([1, 4, 5], [1, 2, 3]))
        for part, filters in zip(patches, np.split(weight, groups), strict=True)
    ]
    return np.concatenate(results, axis=3).transpose(0, 3, 1, 2)


def deconvolve(x, weight, stride, padding, groups):
    n, c, h, w = x.shape
    spread = np.zeros((n, c, (h - 1) * stride[0] + 1, (w - 1) * stride[1] + 1), np.float32)
    spread[:, :, :: stride[0], :: stride[1]] = x
    flipped = np.concatenate([part.swapaxes(0, 1) for part in np.split(weight[..., ::-1, ::-1], groups)])
    margins = [size - 1 - pad for size, pad in zip(weight.shape[2:], padding, strict=True)]
    return convolve(spread, flipped, (1, 1), margins, groups)


def run_layer(folder, step, x):
    x = x.reshape(step["input_dims"])
    inputs, outputs, groups = x.shape[1], step["output_dims"][1], step["groups"]
    with open(folder / step["file"], "rb") as file:

        def take(*shape):
            return np.frombuffer(file.read(4 * int(np.prod(shape))), "<f4").reshape(shape)

        geometry = step["stride"], step["padding"], groups
        if step["type"] == "Dense":
            y = (x.reshape(len(x), -1) @ take(outputs, inputs).T)[:, :, None, None]
        elif step["type"] == "Conv2d":
            y = convolve(x, take(outputs, inputs // groups, *step["kernel"]), *geometry)
        else:
            y = deconvolve(x, take(inputs, outputs // groups, *step["kernel"]), *geometry)
        if step["additional_bias"]:
            y = y + take(outputs, 1, 1)
        bias = take(outputs, 1, 1)
        if step["batchnorm"]:
            scales, mean, variance = take(3, outputs, 1, 1)
            y = (y - mean) / np.sqrt(variance + EPS) * scales
        assert file.read() == b"", f"{step['file']} is longer than the engine reads"
    assert list(y.shape) == step["output_dims"]
    return (y + bias).reshape(step["output_shape"])


def max_pool(x, kernel_size, stride, padding, **_):
    return windows(x, kernel_size, stride, padding, -np.inf).max(axis=(4, 5))


def global_average(x, output_size):
    assert output_size == [1, 1]
    return x.mean(axis=(2, 3), keepdims=True)


OPERATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "add": lambda x, y, alpha: x + alpha * y,
    "sub": lambda x, y, alpha: x - alpha * y,
    "max_pool2d": max_pool,
    "adaptive_avg_pool2d": global_average,
    "flatten": lambda x, start_dim, end_dim: x.reshape(*x.shape[:start_dim], -1),
}


def run_network(folder):
    """The index, and every value that it names, starting from debug/input.bin."""
    index = json.loads((folder / "index.json").read_text())
    values = {"input": np.fromfile(folder / "debug/input.bin", "<f4").reshape(index["inputs"][0]["shape"])}
    for constant in index["constants"]:
        array = np.fromfile(folder / constant["file"], constant["dtype"])
        values[constant["value"]] = array.reshape(constant["shape"])
    for step in index["steps"]:
        if step["kind"] == "layer":
            values[step["output"]] = run_layer(folder, step, values[step["input"]])
        else:
            settings = {
                name: value for name, value in step["arguments"].items() if not isinstance(value, dict)
            }
            sources = [values[name] for name in step["inputs"]]
            values[step["outputs"][0]] = OPERATIONS[step["type"]](*sources, **settings)
    return index, values
