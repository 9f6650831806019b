"""Holding each artifact to the script's own file, or to the outputs that the script got from its model."""

import copy
import filecmp
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
import torch

from weightsmith.checkpoints.entries import inside, plain_entry
from weightsmith.checkpoints.find import TOP, entry_at, find_weights
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.checkpoints.tree import is_module
from weightsmith.errors import WeightsmithError, listing
from weightsmith.models.outputs import flatten
from weightsmith.models.value_flow import leaves
from weightsmith.record.draft import Artifact, Example
from weightsmith.record.interfaces import Differences, onnx_differences, torch_differences
from weightsmith.tensors.differences import compare_weights, relative_distance
from weightsmith.tensors.digests import data_digest
from weightsmith.text import counted, figure

Arrays = list[np.ndarray[Any, Any]]

# As a build's default tolerances, by the type that either side computes in.
_TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 3e-2}
# Folding a norm rounds differently than torch does.
_FOLDED = 1e-6


class Comparison(NamedTuple):
    # "equal", "differs" or "unsure".
    verdict: str
    text: str
    # What the file's consumer has to do differently, although the values are the same.
    remarks: Sequence[str] = ()
    # Whether a graph gives other answers, so that the recipe's model is not the script's.
    is_another_model: bool = False


def compare(artifact: Artifact, file: Path, is_folded: bool) -> Comparison | None:
    """None if the script has left nothing to hold the artifact to."""
    theirs = artifact.script_file
    if theirs is not None and filecmp.cmp(theirs, file, shallow=False):
        return Comparison("equal", "the same bytes")
    if artifact.keys["format"] in ("torch", "safetensors"):
        return _compare_weights(artifact, theirs, file, is_folded) if theirs else None
    if not artifact.examples or (theirs is None and artifact.examples[0].outputs is None):
        return None
    try:
        return _compare_graphs(artifact, theirs, file)
    except Exception as error:
        # The runtimes have no types for their errors.
        return Comparison("unsure", f"it can't be run beside the artifact: {str(error).strip()}")


def _compare_weights(artifact: Artifact, theirs: Path, ours: Path, is_folded: bool) -> Comparison:
    place = artifact.keys.get("envelope", {}).get("weights", TOP)
    checkpoints = [open_checkpoint(theirs), open_checkpoint(ours)]
    a, b = (find_weights(each, place)[1] for each in checkpoints)
    report = compare_weights(a, b)
    text = f"the same {counted(len(a), 'tensor')}"
    if is_folded and not report["equal"]:
        report = compare_weights(
            a, b, _TOLERANCES[artifact.keys["dtype"]] if "dtype" in artifact.keys else _FOLDED
        )
        text += ", up to rounding"
    different = [row["name"] for row in report["changed"] if not row["within_tolerance"]]
    different += [*report["only_in_a"], *report["only_in_b"], *report["changed_extras"]]
    if place != TOP:
        first, second = (_entries(each.tree, place) for each in checkpoints)
        different += [f"the entry '{name}'" for name in first | second if first.get(name) != second.get(name)]
        text += " and entries"
    if different:
        return Comparison("differs", f"in {listing(different, 3)}")
    remarks = []
    if is_module(entry_at(checkpoints[0], place)):
        remarks.append("it is a state dict, and not a pickled model")
    if checkpoints[0].container != checkpoints[1].container:
        remarks.append("it is in torch's zip format, which torch reads from 1.6 on")
    return Comparison("equal", text, remarks)


def _entries(node: Any, place: str) -> dict[str, str]:
    """A digest of each entry beside the weights."""
    step, _, rest = place.partition("/")
    digests = {}
    for key, item in inside(node).items():
        if key != step:
            try:
                digests[key] = data_digest(_comparable(plain_entry(item)))
            except WeightsmithError:
                digests[key] = "an object"
        elif rest:
            digests |= {f"{key}/{name}": digest for name, digest in _entries(item, rest).items()}
    return digests


def _comparable(data: Any) -> Any:
    """Plain data in which neither the order of keys counts, nor whether a sequence is a list or a tuple."""
    if isinstance(data, dict):
        return {key: _comparable(data[key]) for key in sorted(data, key=repr)}
    if isinstance(data, list | tuple):
        return [_comparable(item) for item in data]
    return data


def _compare_graphs(artifact: Artifact, theirs: Path | None, ours: Path) -> Comparison:
    format_name = artifact.keys["format"]
    run_ours = _runner(format_name, ours, None)
    run_theirs = _runner(format_name, theirs, artifact.script_method) if theirs else None
    tolerance = _TOLERANCES[artifact.keys.get("dtype", "float32")]
    errors = []
    for index, example in enumerate(artifact.examples):
        try:
            given = run_ours(example)
        except Exception:
            # The script's later calls may have other sizes than a file with fixed ones takes.
            if index and run_theirs is None:
                continue
            raise
        if not index and _distance(given, run_ours(example)) > tolerance:
            return Comparison(
                "unsure", "the model draws random numbers, so no two runs give the same outputs"
            )
        if run_theirs:
            wanted = run_theirs(example)
        else:
            wanted = _arrays(example.outputs)
            types = [str(each.dtype).removeprefix("torch.") for each in example.outputs or ()]
            tolerance = max([tolerance, *(_TOLERANCES.get(each, 0) for each in types)])
        if [each.shape for each in wanted] != [each.shape for each in given]:
            shapes = [listing(str(list(each.shape)) for each in side) for side in (wanted, given)]
            return Comparison(
                "differs", f"the script's outputs are {shapes[0]}, and the artifact's {shapes[1]}"
            )
        errors.append(_distance(wanted, given))
    error = max(errors)
    if error > tolerance:
        text = f"the outputs have a relative error of {figure(error)}"
        return Comparison("differs", text, is_another_model=True)
    differences = Differences()
    if theirs and format_name == "onnx":
        differences = onnx_differences(theirs, ours)
    elif theirs:
        differences = torch_differences(artifact, theirs, _torch_module(format_name, theirs))
    text = f"the same outputs, error {figure(error)}"
    if differences.lost:
        return Comparison("differs", f"{text}, but the artifact lacks {listing(differences.lost)}")
    return Comparison("equal", "; ".join([text, *differences.minor]), differences.remarks)


def _torch_module(format_name: str, file: Path) -> Any:
    if format_name == "pt2":
        with file.open("rb") as stream:
            return torch.export.load(stream).module()
    return torch.jit.load(file)  # type: ignore[no-untyped-call]


def _runner(format_name: str, file: Path, script_method: str | None) -> Callable[[Example], Arrays]:
    """Runs a file as its consumer would. The script's own takes nested arguments, and ours flat ones."""
    if format_name == "onnx":
        return _onnx_runner(file)
    module = getattr(_torch_module(format_name, file), script_method or "forward")

    def run(example: Example) -> Arrays:
        # A model may write to its inputs.
        example = copy.deepcopy(example)
        with torch.no_grad():
            if script_method:
                return _arrays(module(*example.args, **example.kwargs))
            return _arrays(module(*example.tensors.values()))

    return run


def _onnx_runner(file: Path) -> Callable[[Example], Arrays]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    inputs = session.get_inputs()

    def run(example: Example) -> Arrays:
        tensors = list(example.tensors.values())
        if all(each.name in example.tensors for each in inputs):
            tensors = [example.tensors[each.name] for each in inputs]
        elif len(inputs) > len(tensors):
            # The older exporter makes inputs of numbers too.
            given = leaves([example.args, example.kwargs])
            tensors = [
                torch.as_tensor(each) for each in given if isinstance(each, torch.Tensor | int | float)
            ]
        if len(tensors) != len(inputs):
            raise WeightsmithError(
                f"its inputs ({listing(each.name for each in inputs)}) are not the model's"
            )
        feed = {}
        for port, tensor in zip(inputs, tensors, strict=True):
            element = onnx.TensorProto.DataType.Value(port.type.removeprefix("tensor(")[:-1].upper())
            feed[port.name] = tensor.numpy().astype(onnx.helper.tensor_dtype_to_np_dtype(element))
        return list(session.run(None, feed))

    return run


def _arrays(result: Any) -> Arrays:
    tensors = (tensor.detach() for _, tensor in flatten(result))
    return [(each.float() if each.dtype == torch.bfloat16 else each).numpy() for each in tensors]


def _distance(wanted: Sequence[np.ndarray[Any, Any]], given: Sequence[np.ndarray[Any, Any]]) -> float:
    """The largest relative L2 error of an output."""
    if [each.shape for each in wanted] != [each.shape for each in given]:
        return np.inf
    return max(
        (relative_distance([(a.reshape(-1), b.reshape(-1))]) for a, b in zip(wanted, given, strict=True)),
        default=0.0,
    )
