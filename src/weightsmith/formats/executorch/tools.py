"""What runs in ExecuTorch's Python, which may have no Weightsmith."""

from __future__ import annotations

import json
import re
import traceback
from collections.abc import Callable, Collection
from typing import Any


def convert(source: str, path: str, backend: str, names: dict[str, str]) -> tuple[list[str], list[list[int]]]:
    """Lower the torch.export program at `source`. Each entry of `names` becomes a constant method.

    Returns the operators that XNNPACK has offered to run and then failed on, and each input's axes whose
    sizes are fixed in the program.
    """
    import torch
    from executorch.exir import to_edge_transform_and_lower
    from executorch.runtime import Runtime

    declined: list[str] = []
    try:
        if backend == "xnnpack":
            edge, declined = _lower_to_xnnpack(source, names)
        else:
            edge = to_edge_transform_and_lower(torch.export.load(source), constant_methods=names)
        fixed = _fixed_axes(edge.exported_program())
        program = edge.to_executorch()
    except Exception as error:
        operators = _unsupported_operators(str(error))
        if operators:
            raise NotImplementedError(*operators) from error
        raise
    # An operator without a kernel exports well, and fails on the device with only an error number.
    kernels = Runtime.get().operator_registry.operator_names
    without_kernel = []
    for plan in program.executorch_program.execution_plan:
        for operator in plan.operators:
            if f"{operator.name}.{operator.overload}".rstrip(".") not in kernels:
                without_kernel.append(operator.name)
    if without_kernel:
        raise NotImplementedError(*without_kernel)
    with open(path, "wb") as file:
        program.write_to_file(file)
    return declined, fixed


def load(path: str, output_names: list[str]) -> Callable[[dict[str, Any]], list[Any]]:
    """A function that runs `forward` on named arrays. The program's own lists of names give the positions."""
    import torch
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(path)
    method = program.load_method("forward")
    takes = json.loads(program.load_method("input_names").execute([])[0])
    gives = json.loads(program.load_method("output_names").execute([])[0])

    def run(inputs: dict[str, Any]) -> list[Any]:
        _require_names("input", takes, inputs)
        _require_names("output", gives, output_names)
        for index, name in enumerate(takes):
            shape = list(inputs[name].shape)
            largest = list(program.metadata("forward").input_tensor_meta(index).sizes())
            if any(size > bound for size, bound in zip(shape, largest, strict=False)):
                raise ValueError(
                    f"'{name}' is {shape}, and the program takes at most {largest}. "
                    "List a larger size in dims."
                )
        results = method.execute([torch.from_numpy(inputs[name]) for name in takes])
        by_name = dict(zip(gives, results, strict=True))
        return [by_name[name] for name in output_names]

    return run


def _lower_to_xnnpack(source: str, names: dict[str, str]) -> tuple[Any, list[str]]:
    """The lowered program, and the operators that had to be left to the portable kernels.

    XNNPACK's partitioner claims some nodes that its compiler can't take, such as a reshape with two dynamic
    axes. Each time that happens, the program is lowered again without that operator.
    """
    import torch
    from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    configs = {config.__name__: config for config in ALL_PARTITIONER_CONFIGS}
    declined = []
    is_widened = False
    while True:
        # Lowering changes the program.
        exported = torch.export.load(source)
        if is_widened:
            exported = _with_2d_convolutions(exported)
        partitioner = XnnpackPartitioner(list(configs.values()))
        try:
            edge = to_edge_transform_and_lower(exported, partitioner=[partitioner], constant_methods=names)
        except Exception as error:
            claimant = _claimant(error)
            if claimant not in configs:
                raise
            if claimant == "ConvolutionConfig" and not is_widened:
                is_widened = True
            else:
                declined.append(configs.pop(claimant).target_name.partition(".")[0])
        else:
            return edge, declined


def _claimant(error: BaseException) -> str:
    """The name of the partitioner's config that claimed the node on which XNNPACK's compiler failed."""
    import torch

    while error.__cause__ is not None:
        error = error.__cause__
    # The outermost frame with a node is a loop over the graph. Those inside it also look at its neighbours.
    held = (frame.f_locals.get("node") for frame, _ in traceback.walk_tb(error.__traceback__))
    nodes = [node for node in held if isinstance(node, torch.fx.Node) and node.op == "call_function"][:1]
    for node in nodes:
        if claimants := node.meta.get("xnn_partitioner_config"):
            return str(claimants[-1])
        # The compiler has put this node in: a convolution for a batch norm, or else for the node's user.
        if "convolution" in str(node.target):
            return "BatchNormConfig"
        nodes += [user for user in node.users if user not in nodes]
    return ""


def _with_2d_convolutions(exported: Any) -> Any:
    """The program with each 1D convolution as a 2D one between two reshapes.

    XNNPACK does the same, but can't reshape with two dynamic axes. This way the portable kernels reshape, and
    XNNPACK keeps the convolution, at which they are slow.
    """
    import torch
    from executorch.exir.passes.constant_prop_pass import constant_prop_pass

    aten = torch.ops.aten

    def widened(operator: Any, *neutral: int | None) -> Callable[..., Any]:
        """`neutral` has, for each argument after the bias, its value along the new axis, or None."""

        def call(x: Any, weight: Any, bias: Any = None, *options: Any) -> Any:
            pairs = zip(options, neutral, strict=False)
            wide = [option if value is None else [*option, value] for option, value in pairs]
            return operator(x.unsqueeze(-1), weight.unsqueeze(-1), bias, *wide).squeeze(-1)

        return call

    exported = exported.run_decompositions(
        {
            aten.conv1d.default: widened(aten.conv2d.default, 1, 0, 1, None),
            aten.conv1d.padding: widened(aten.conv2d.padding, 1, None, 1, None),
            aten.conv_transpose1d.default: widened(aten.conv_transpose2d.input, 1, 0, 0, None, 1),
        }
    )
    # XNNPACK takes only constant weights.
    others = {node.target for node in exported.graph.nodes if node.op == "call_function"}
    return constant_prop_pass(exported, custom_skip_targets=others - {aten.unsqueeze.default})


def _fixed_axes(exported: Any) -> list[list[int]]:
    inputs = exported.graph_signature.user_inputs
    shapes = [node.meta["val"].shape for node in exported.graph.nodes if node.name in inputs]
    return [[axis for axis, size in enumerate(shape) if str(size).isdecimal()] for shape in shapes]


def _require_names(kind: str, present: Collection[str], names: Collection[str]) -> None:
    if set(present) != set(names):
        raise ValueError(f"its {kind}s are {list(present)}, not {list(names)}")


def _unsupported_operators(message: str) -> list[str]:
    """The operators that one of ExecuTorch's errors complains of."""
    operators = re.findall(r"Operator torch\._ops\.(\S+) is not (?:in Core ATen|Aten Canonical)", message)
    if operators:
        return operators
    missing = re.search(r"Missing out variants: \{(.*)\}", message)
    if missing:
        return re.findall(r"'(.*?)'", missing[1])
    return []
