"""What runs in ExecuTorch's Python, which may have no Weightsmith."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection
from typing import Any


def convert(source: str, path: str, backend: str, names: dict[str, str]) -> None:
    """Lower the torch.export program at `source`. Each entry of `names` becomes a constant method."""
    import torch
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from executorch.runtime import Runtime

    try:
        exported = torch.export.load(source)
        partitioner = [XnnpackPartitioner()] if backend == "xnnpack" else None
        edge = to_edge_transform_and_lower(exported, partitioner=partitioner, constant_methods=names)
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
