"""What a consumer would notice between a script's graph file and the artifact, besides the values."""

import copy
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import torch

from weightsmith.errors import listing
from weightsmith.models.torch_internals import script_methods
from weightsmith.record.draft import Artifact
from weightsmith.record.onnx_files import opset_of


@dataclass
class Differences:
    # What the script's file has or takes, and the artifact doesn't.
    lost: list[str] = field(default_factory=list)
    # What a consumer's code has to do differently.
    remarks: list[str] = field(default_factory=list)
    # What the script left to torch, or what has a mark already.
    minor: list[str] = field(default_factory=list)


def onnx_differences(theirs: Path, ours: Path) -> Differences:
    a, b = (onnx.load(each, load_external_data=False) for each in (theirs, ours))
    differences = Differences()
    if opset_of(a) != opset_of(b):
        differences.minor.append(f"opset {opset_of(b)}, not {opset_of(a)}")
    if a.ir_version < b.ir_version:
        differences.remarks.append(f"its IR version is {b.ir_version}, not {a.ir_version}")
    weights = {each.name for each in a.graph.initializer}
    inputs = [each for each in a.graph.input if each.name not in weights]
    for what, first, second in (
        ("inputs", inputs, b.graph.input),
        ("outputs", a.graph.output, b.graph.output),
    ):
        names = [listing(each.name for each in side) for side in (first, second)]
        if names[0] != names[1]:
            differences.minor.append(f"its {what} are {names[1]}, not {names[0]}")
        if len(first) == len(second) and _types(first) != _types(second):
            differences.remarks.append(f"its {what} are {_types(second)}, not {_types(first)}")
    if len(inputs) > len(b.graph.input):
        differences.remarks.append("the numbers among the script's inputs are built in")
    elif len(inputs) == len(b.graph.input):
        for first_port, second_port in zip(inputs, b.graph.input, strict=True):
            axes = zip(
                first_port.type.tensor_type.shape.dim, second_port.type.tensor_type.shape.dim, strict=False
            )
            fixed = [axis for axis, (one, other) in enumerate(axes) if one.dim_param and not other.dim_param]
            differences.lost += [f"the dynamic axis {axis} of {second_port.name}" for axis in fixed]
    return differences


def torch_differences(artifact: Artifact, theirs: Path, module: Any) -> Differences:
    """For TorchScript and pt2. `module` is the script's file, loaded."""
    differences = Differences()
    with zipfile.ZipFile(theirs) as archive:
        extras = [
            each
            for each in archive.infolist()
            if each.filename.split("/")[1:2] == ["extra"] and each.file_size
        ]
    differences.lost += [f"the extra file {each.filename.split('/', 2)[2]}" for each in extras]
    if artifact.script_method != "forward":
        differences.remarks.append(f"its `forward` is the script's `{artifact.script_method}`")
    elif isinstance(module, torch.jit.ScriptModule):
        # The compiler also keeps the methods that others call.
        methods = {name: getattr(module, name).code for name in script_methods(module)}
        called = "".join(methods.values())
        own = [name for name in methods if name != "forward" and f").{name}(" not in called]
        differences.lost += [f"the method {name}" for name in own]
    example = copy.deepcopy(artifact.examples[0])
    given = [*example.args, *example.kwargs.values()]
    if not all(isinstance(each, torch.Tensor) for each in given):
        differences.remarks.append(f"it takes only flat tensors ({listing(example.tensors)})")
    elif [each.dtype for each in given] != [each.dtype for each in example.tensors.values()]:
        differences.remarks.append("it takes and returns float32")
    with torch.no_grad():
        result = getattr(module, artifact.script_method)(*example.args, **example.kwargs)
    is_flat = (
        isinstance(result, tuple)
        and len(result) > 1
        and all(isinstance(each, torch.Tensor) for each in result)
    )
    if not (is_flat or isinstance(result, torch.Tensor)):
        differences.remarks.append(f"it returns flat tensors, and not a {type(result).__name__} of them")
    return differences


def _types(ports: Sequence[onnx.ValueInfoProto]) -> str:
    types = (onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type) for each in ports)
    return listing(dict.fromkeys(each.name for each in types))
