"""Gives a graph the random numbers that the model drew.

In a copy of the file, each random node reads its numbers from a stream, which is a further input. The
node's own mean, scale and shape still apply, so a file that has them wrong gives other outputs.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx import NodeProto, TensorProto, helper

from weightsmith.formats.onnx.rewriting import Nodes, all_graphs, all_nodes, attributes, carry, value_types
from weightsmith.models.draws import Draw

RANDOM_OPERATORS = {
    "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli",
}  # fmt: skip
# torch's operators, with their `_like` forms, whose results `streams` can work back from.
REPLAYED = {
    "randn", "normal", "rand", "uniform", "exponential", "randint", "bernoulli", "native_dropout",
    "multinomial",
}  # fmt: skip
_STREAMS = ("weightsmith_normal", "weightsmith_uniform", "weightsmith_gumbel")
# For a file that draws more than the model did, as a lossy one can where sizes follow from values.
_SPARE = 4099
# Keeps a replayed choice away from the edge at which rounding would turn it.
_MARGIN = 0.02
_RANK = re.compile(r"#draw(\d+)$")


def is_random(node: ir.Node | NodeProto) -> bool:
    # Dropout's third input says whether it is on.
    inputs = node.inputs if isinstance(node, ir.Node) else node.input
    return node.op_type in RANDOM_OPERATORS or (node.op_type == "Dropout" and len(inputs) > 2)


def seed_nodes(model: ir.Model) -> None:
    """For the passes: calibration is then repeatable, and no two random nodes look like one."""
    for seed, node in enumerate(_in_order([n for n in model.graph.all_nodes() if is_random(n)]), 1):
        make: Any = ir.AttrInt64 if node.op_type == "Dropout" else ir.AttrFloat32
        node.attributes["seed"] = make("seed", seed if node.op_type == "Dropout" else float(seed))


def unseed_nodes(model: ir.Model) -> None:
    nodes = [node for node in model.graph.all_nodes() if is_random(node) and "seed" in node.attributes]
    seeds = [int(node.attributes.pop("seed").value) for node in nodes]
    # Passes sort nodes anew. The names then tell in which order the model draws.
    for node, seed in zip(nodes, seeds, strict=True):
        node.name = _RANK.sub("", node.name or "") + (f"#draw{seed}" if seeds != sorted(seeds) else "")


def _in_order(nodes: list[Any]) -> list[Any]:
    return sorted(nodes, key=lambda node: int(rank[1]) if (rank := _RANK.search(node.name or "")) else 0)


def take_noise_as_input(model: onnx.ModelProto) -> None:
    """Adds the streams as the last inputs, and how much of them was read as the last output."""
    graph = model.graph
    for each in all_graphs(graph):
        _sort_by_rank(each)
    dtypes = value_types(model)

    def step(nodes: Nodes, node: NodeProto, offset: str) -> str:
        # onnxruntime computes Bernoulli from a definition that has the odds reversed, so it stays to fail.
        if not is_random(node) or node.op_type == "Bernoulli":
            nodes.made.append(node)
            return offset
        return _Replacement(nodes, node, offset, dtypes).make()

    carry(graph, np.int64(0), step)
    graph.input.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, [None]) for name in _STREAMS)


def _sort_by_rank(graph: onnx.GraphProto) -> None:
    """Move each random node, with what it needs, into the order in which the model draws."""
    if not any(_RANK.search(node.name) for node in graph.node):
        return
    nodes = list(graph.node)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output}
    order: list[int] = []
    for first in _in_order([node for node in nodes if is_random(node)]):
        needed, waiting = set(order), [producers[first.output[0]]]
        while waiting:
            if (index := waiting.pop()) not in needed:
                needed.add(index)
                readers = all_nodes(onnx.GraphProto(node=[nodes[index]]))
                waiting += [producers[n] for reader in readers for n in reader.input if n and n in producers]
        order += sorted(needed.difference(order))
    order += sorted(set(range(len(nodes))).difference(order))
    del graph.node[:]
    graph.node.extend(nodes[index] for index in order)


class _Replacement:
    def __init__(self, nodes: Nodes, node: NodeProto, offset: str, dtypes: dict[str, int]) -> None:
        self._add, self._node, self._offset, self._dtypes = nodes, node, offset, dtypes
        self._given = attributes(node)

    def make(self) -> str:
        """Returns the offset after this node's numbers."""
        add, node, given = self._add, self._node, self._given
        shape = add("Shape", node.input[0]) if node.input else add.constant(given["shape"], np.int64)
        dtype = given.get("dtype") or self._dtypes.get(node.output[0]) or TensorProto.FLOAT
        if node.op_type == "Multinomial":
            result, dtype = self._choices(shape), given.get("dtype", TensorProto.INT32)
        elif node.op_type == "Dropout":
            result = self._dropped(shape)
        elif "Normal" in node.op_type:
            result = self._scaled(self._read(0, shape), given.get("scale", 1.0), given.get("mean", 0.0))
        else:
            low = given.get("low", 0.0)
            result = self._scaled(self._read(1, shape), given.get("high", 1.0) - low, low)
        add("Cast", result, to=dtype, output=node.output[0])
        return self._offset

    def _scaled(self, numbers: str, scale: float, shift: float) -> str:
        add = self._add
        return add("Add", add("Mul", numbers, add.constant(scale)), add.constant(shift))

    def _read(self, stream: int, shape: str) -> str:
        add, start = self._add, self._offset
        self._offset = add("Add", start, add("Size", add("ConstantOfShape", shape)))
        places = add("Range", start, self._offset, add.constant(1, np.int64))
        numbers = add("Gather", _STREAMS[stream], add("Mod", places, add("Size", _STREAMS[stream])))
        return add("Reshape", numbers, shape)

    def _choices(self, shape: str) -> str:
        """The largest of the log-probabilities plus Gumbel noise is a sample from them."""
        add = self._add
        samples = add.constant([self._given.get("sample_size", 1)], np.int64)
        noise = self._read(2, add("Concat", samples, shape, axis=0))
        scores = add("Add", add("Cast", self._node.input[0], to=TensorProto.FLOAT), noise)
        return add("Transpose", add("ArgMax", scores, axis=2, keepdims=0))

    def _dropped(self, shape: str) -> str:
        add, start = self._add, self._offset
        data, ratio, is_on = (add("Cast", name, to=TensorProto.FLOAT) for name in self._node.input)
        share = add("Sub", add.constant(1), add("Mul", ratio, is_on))
        mask = add("Less", self._read(1, shape), share, output="".join(self._node.output[1:]))
        self._offset = add("Where", add("Less", share, add.constant(1)), self._offset, start)
        return add("Div", add("Mul", data, add("Cast", mask, to=TensorProto.FLOAT)), share)


def streams(draws: Sequence[Draw]) -> list[torch.Tensor]:
    """Standard normal, uniform and Gumbel numbers from which the model's draws follow.

    A draw has its place in all three. In two it holds unrelated numbers, for a node of the wrong kind.
    """
    generator = torch.Generator().manual_seed(0)

    def unrelated(size: int) -> list[torch.Tensor]:
        uniform = torch.rand(2, size, generator=generator).clamp(min=1e-9)
        return [torch.randn(size, generator=generator), uniform[0], -(-uniform[1].log()).log()]

    parts = []
    for draw in draws:
        if draw.is_live and (found := _underlying(draw, generator)):
            parts.append(unrelated(found[1].numel()))
            parts[-1][found[0]] = found[1].flatten().float()
    parts.append(unrelated(_SPARE))
    return [torch.cat(stream) for stream in zip(*parts, strict=True)]


def _underlying(draw: Draw, generator: torch.Generator) -> tuple[int, torch.Tensor] | None:
    """The stream, and the numbers in it that give this draw."""
    given, drawn = draw.arguments, draw.result.double()
    match draw.operator.removesuffix("_like"):
        case "randn" | "normal":
            return 0, ((drawn - given.get("mean", 0)) / given.get("std", 1)).nan_to_num(0, 0, 0)
        case "rand" | "uniform":
            low = given.get("from", 0)
            return 1, (drawn - low) / (given.get("to", 1) - low)
        case "exponential":
            return 1, -(-drawn * given["lambd"]).expm1()
        case "randint":
            low = given.get("low", 0)
            return 1, (drawn - low + 0.5) / (given["high"] - low)
        case "bernoulli" | "native_dropout":
            odds = given["p"] if "p" in given else given["self"]
            odds = 1 - odds if draw.operator == "native_dropout" else odds
            within = _MARGIN / 2 + (1 - _MARGIN) * torch.rand(drawn.shape, generator=generator)
            return 1, torch.where(drawn > 0, odds * within, odds + (1 - odds) * within)
        case "multinomial":
            return 2, _gumbel_noise(given["self"], draw.result, generator)
    return None


def _gumbel_noise(weights: torch.Tensor, chosen: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Noise for each sample, row and class, under which the chosen class wins."""
    logs = weights.reshape(-1, weights.shape[-1]).double().clamp(min=1e-300).log()
    winners = chosen.reshape(len(logs), -1).T[..., None]
    shape = (len(winners), *logs.shape)
    scores = logs - torch.empty(shape, dtype=torch.float64).exponential_(generator=generator).log()
    best = scores.amax(-1, keepdim=True)
    others = logs - torch.empty(shape, dtype=torch.float64).exponential_(generator=generator).log()
    # The others are drawn on the condition that they stay below the winner.
    return (-torch.logaddexp(-best, -others)).scatter(-1, winners, best + 5 * _MARGIN) - logs
