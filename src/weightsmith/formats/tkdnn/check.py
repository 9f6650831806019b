"""Holds a staged folder to the network that torch ran."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from weightsmith.checks.compare import relative_error
from weightsmith.checks.sizes import draws
from weightsmith.checks.traits import survey
from weightsmith.errors import CheckError, listing
from weightsmith.formats.base import Details
from weightsmith.formats.tkdnn.index import INDEX_FILE, Dump, Layer, encode_index
from weightsmith.formats.tkdnn.network import Network, as_floats
from weightsmith.formats.tkdnn.replay import Replay, are_equal, read_array
from weightsmith.models.runner import ModelRunner
from weightsmith.storage.paths import files_under
from weightsmith.tensors.parallel import parallel_map, usable_cores

# Relative L2, for one layer. Rounding stays a hundred times below it, also on another CPU.
TOLERANCE = 1e-4


def check_folder(folder: Path, network: Network, threads: int | None) -> tuple[Details, Replay]:
    """The results, and the network as its files give it."""
    index = network.index
    found = set(files_under(folder))
    if missing := sorted(index.files - found):
        raise CheckError(f"files are missing: {listing(missing)}")
    if extra := sorted(found - index.files):
        raise CheckError(f"it holds files that belong to no layer: {listing(extra)}")
    if (folder / INDEX_FILE).read_bytes() != encode_index(index):
        raise CheckError(f"{INDEX_FILE} does not describe the network that the model runs")
    replay = Replay(folder, index)
    errors = parallel_map(lambda layer: _check_layer(layer, replay, network), index.layers, threads)
    for constant in index.constants:
        _compare(constant.file, replay.constants[constant.value], network.values[constant.value])
    parallel_map(lambda dump: _check_dump(folder, dump, network), index.debug, threads)
    worst = max(errors, default=0.0)
    results: Details = {
        "layers": {"recomputed": len(index.layers), "error": float(f"{worst:.4g}"), "tolerance": TOLERANCE}
    }
    if index.debug:
        results["activations"] = {"compared": len(index.debug)}
    return results, replay


def check_beside_the_model(
    folder: Path, network: Network, model: ModelRunner, threads: int | None
) -> tuple[Details, Replay]:
    """For a trace of the source model: `check_folder`, and meanwhile the calls that a comparison needs."""
    with ThreadPoolExecutor(1) as beside:
        checking = beside.submit(check_folder, folder, network, max((threads or usable_cores()) - 1, 1))
        try:
            (second,) = draws(model, 1, [model.example()], varied=())
            survey(model, between=second, earlier=network.outputs)
        finally:
            # A wrong file is reported before a model that fails.
            checked = checking.result()
    return checked


def _check_layer(layer: Layer, replay: Replay, network: Network) -> float:
    arrays = replay.arrays[layer.output]
    error = _error(replay.layer_output(layer, network.values[layer.input]), network.values[layer.output])
    if error > TOLERANCE:
        raise CheckError(
            f"{layer.file}, read as tkDNN reads it, does not compute what '{' + '.join(layer.modules)}' "
            f"does: the relative L2 error is {error:.3g}, over {TOLERANCE:g}"
        )
    # One input can't show every wrong weight: those of a channel that it leaves at zero never count.
    for (name, array), expected in zip(arrays.items(), network.contents[layer.file], strict=True):
        _compare(f"the {name} in {layer.file}", array, expected.reshape(array.shape))
    return error


def _check_dump(folder: Path, dump: Dump, network: Network) -> None:
    _compare(dump.file, read_array(folder, dump.file, dump.shape), as_floats(network.values[dump.value]))


def _compare(what: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
    if (error := _error(actual, expected)) > TOLERANCE:
        raise CheckError(f"{what} differs from the model's, with a relative L2 error of {error:.3g}")


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Relative L2. What is not finite must be the same on both sides."""
    if are_equal(actual, expected):
        return 0.0
    if math.isfinite(error := relative_error(actual, expected)):
        return error
    finite = expected.isfinite()
    if not torch.allclose(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    error = relative_error(actual[finite], expected[finite])
    return error if math.isfinite(error) else math.inf
