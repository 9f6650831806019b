"""Checks each file of a tkdnn artifact against the values that torch computed in the trace."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from weightsmith.checks.compare import output_error
from weightsmith.checks.traits import traits_of
from weightsmith.checks.verdicts import DEFAULT_TOLERANCES, figure
from weightsmith.errors import CheckError, listing
from weightsmith.formats.base import Details
from weightsmith.formats.tkdnn.index import INDEX_FILE, Dump, Index, Layer, encode_index
from weightsmith.formats.tkdnn.network import Network, as_floats
from weightsmith.formats.tkdnn.replay import Replay, are_equal, read_array
from weightsmith.models.runner import ModelRunner
from weightsmith.storage.paths import files_under
from weightsmith.threads import parallel_map, usable_cores

# Relative L2, for one layer. Rounding stays a hundred times below it, also on another CPU.
TOLERANCE = DEFAULT_TOLERANCES["float32"]


def check_folder(folder: Path, network: Network, threads: int | None) -> tuple[Details, Replay]:
    """Raise CheckError for a wrong file. Returns the figures, and the network as its files give it."""
    index = network.index
    _check_listing(folder, index)
    replay = Replay(folder, index)
    errors = parallel_map(lambda layer: _check_layer(layer, replay, network), index.layers, threads)
    for constant in index.constants:
        _compare(constant.file, replay.constants[constant.value], network.values[constant.value])
    parallel_map(lambda dump: _check_dump(folder, dump, network), index.debug, threads)
    worst = max(errors, default=0.0)
    results: Details = {
        "layers": {"recomputed": len(index.layers), "error": figure(worst), "tolerance": TOLERANCE}
    }
    if index.debug:
        results["activations"] = {"compared": len(index.debug)}
    return results, replay


def check_beside_the_model(
    folder: Path, network: Network, model: ModelRunner, threads: int | None
) -> tuple[Details, Replay]:
    """`check_folder` in the background, while the model makes the calls that the comparison will need.

    The network must be a trace of the source model, since its outputs stand for one of those calls.
    """
    other_threads = max((threads or usable_cores()) - 1, 1)
    with ThreadPoolExecutor(1) as background:
        checking = background.submit(check_folder, folder, network, other_threads)
        try:
            second = model.inputs.case(model.example().dims, draw=1)
            traits_of(model, between=second, earlier=network.outputs)
        finally:
            # A wrong file is reported before a model that fails.
            checked = checking.result()
    return checked


def _check_listing(folder: Path, index: Index) -> None:
    """The folder must hold this index, and exactly the files that it names."""
    files = set(files_under(folder))
    missing = sorted(index.files - files)
    if missing:
        raise CheckError(f"files are missing: {listing(missing)}")
    extra = sorted(files - index.files)
    if extra:
        raise CheckError(f"it holds files that belong to no layer: {listing(extra)}")
    if (folder / INDEX_FILE).read_bytes() != encode_index(index):
        raise CheckError(f"{INDEX_FILE} does not describe the network that the model runs")


def _check_layer(layer: Layer, replay: Replay, network: Network) -> float:
    """Recompute one layer from its file and its traced input, and return the error."""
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
    error = _error(actual, expected)
    if error > TOLERANCE:
        raise CheckError(f"{what} differs from the model's, with a relative L2 error of {error:.3g}")


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """`output_error`, for values inside a model. Those may hold NaN, which must be in the same places."""
    if are_equal(actual, expected):
        return 0.0
    is_nan = expected.isnan()
    if not is_nan.any():
        return output_error(actual, expected)
    if not actual[is_nan].isnan().all():
        return math.inf
    return output_error(actual[~is_nan], expected[~is_nan])
