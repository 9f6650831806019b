"""What runs in ExecuTorch's Python, which may have no Weightsmith."""

from __future__ import annotations

import re
from collections.abc import Callable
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


def load(path: str) -> Callable[[dict[str, Any]], list[Any]]:
    """A function that runs the program's `forward` on arrays."""
    import torch
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(path)
    method = program.load_method("forward")

    def run(inputs: dict[str, Any]) -> list[Any]:
        for index, (name, array) in enumerate(inputs.items()):
            largest = list(program.metadata("forward").input_tensor_meta(index).sizes())
            if any(size > bound for size, bound in zip(array.shape, largest, strict=False)):
                raise ValueError(
                    f"'{name}' is {list(array.shape)}, and the program takes at most {largest}. "
                    "List a larger size in dims."
                )
        return list(method.execute([torch.from_numpy(array) for array in inputs.values()]))

    return run


def _unsupported_operators(message: str) -> list[str]:
    """The operators that one of ExecuTorch's errors complains of."""
    operators = re.findall(r"Operator torch\._ops\.(\S+) is not (?:in Core ATen|Aten Canonical)", message)
    if operators:
        return operators
    missing = re.search(r"Missing out variants: \{(.*)\}", message)
    if missing:
        return re.findall(r"'(.*?)'", missing[1])
    return []
