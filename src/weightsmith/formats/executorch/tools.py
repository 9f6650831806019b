"""What runs in ExecuTorch's Python, which may have no Weightsmith."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any


def convert(source: str, path: str, backend: str, names: dict[str, str]) -> None:
    import torch
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from executorch.runtime import Runtime

    try:
        edge = to_edge_transform_and_lower(
            torch.export.load(source),
            partitioner=[XnnpackPartitioner()] if backend == "xnnpack" else None,
            constant_methods=names,
        )
        program = edge.to_executorch()
    except Exception as error:
        if operators := re.findall(
            r"Operator torch\._ops\.(\S+) is not (?:in Core ATen|Aten Canonical)", str(error)
        ):
            raise NotImplementedError(*operators) from error
        if missing := re.search(r"Missing out variants: \{(.*)\}", str(error)):
            raise NotImplementedError(*re.findall(r"'(.*?)'", missing[1])) from error
        raise
    # An operator without a kernel exports well, and fails on the device with no more than a number.
    kernels = Runtime.get().operator_registry.operator_names
    used = (each for plan in program.executorch_program.execution_plan for each in plan.operators)
    if absent := [op.name for op in used if f"{op.name}.{op.overload}".rstrip(".") not in kernels]:
        raise NotImplementedError(*absent)
    with open(path, "wb") as file:
        program.write_to_file(file)


def load(path: str) -> Callable[[dict[str, Any]], list[Any]]:
    import torch
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(path)
    method = program.load_method("forward")

    def run(inputs: dict[str, Any]) -> list[Any]:
        for index, (name, array) in enumerate(inputs.items()):
            largest = list(program.metadata("forward").input_tensor_meta(index).sizes())
            if any(size > most for size, most in zip(array.shape, largest, strict=False)):
                raise ValueError(
                    f"'{name}' is {list(array.shape)}, and the program takes at most {largest}. "
                    "List a larger size in dims."
                )
        return list(method.execute([torch.from_numpy(array) for array in inputs.values()]))

    return run
