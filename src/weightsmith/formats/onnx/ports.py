"""A graph's inputs and outputs: reading, naming and checking them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from weightsmith.errors import CheckError
from weightsmith.formats.onnx.names import claim
from weightsmith.models.ports import Port


@dataclass(frozen=True)
class Signature:
    inputs: list[Port]
    outputs: list[Port]


def port_of(value: ir.Value) -> Port:
    dtype = "untyped" if value.dtype is None else np.dtype(value.dtype.numpy()).name
    if value.shape is None:
        return Port(value.name or "", dtype, None)
    return Port(
        value.name or "", dtype, tuple(a if isinstance(a, int) else a.value or "?" for a in value.shape)
    )


def read_signature(graph: ir.Graph) -> Signature:
    return Signature([port_of(value) for value in graph.inputs], [port_of(value) for value in graph.outputs])


def check_signature(graph: ir.Graph, expected: Signature) -> None:
    found = read_signature(graph)
    for kind, ports, wanted in (
        ("input", found.inputs, expected.inputs),
        ("output", found.outputs, expected.outputs),
    ):
        if [port.name for port in ports] != [port.name for port in wanted]:
            raise CheckError(
                f"its {kind}s are {[port.name for port in ports]}, not {[port.name for port in wanted]}"
            )
        for port, want in zip(ports, wanted, strict=True):
            if port.dtype != want.dtype or want.shape not in (None, port.shape):
                raise CheckError(f"its {kind} is `{port}`, not `{want}`")


def name_ports(graph: ir.Graph, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    if (len(graph.inputs), len(graph.outputs)) != (len(inputs), len(outputs)):
        raise CheckError(
            f"it has {len(graph.inputs)} inputs and {len(graph.outputs)} outputs, "
            f"and the model {len(inputs)} and {len(outputs)}"
        )
    claim(graph, dict(zip([*graph.inputs, *graph.outputs], [*inputs, *outputs], strict=True)))
