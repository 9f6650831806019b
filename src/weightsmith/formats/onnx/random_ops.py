"""A graph's random operators: seeding them, and replaying the numbers that the model drew.

To replay, a copy of the file gets three further inputs, the streams, and each random node reads its numbers
from one of them. The node's own mean, scale and shape still apply, so a file that has them wrong gives other
outputs than the model.
"""

import re
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from weightsmith.formats.onnx.editing import StatefulEdit
from weightsmith.formats.onnx.graph import inputs_of, name_of, with_inner_nodes
from weightsmith.models.analysis.rng import Draw

# torch's operators whose draws can be replayed. Their `_like` forms can too.
REPLAYABLE_OPERATORS = {
    "randn", "normal", "rand", "uniform", "exponential", "randint", "bernoulli", "native_dropout",
    "multinomial",
}  # fmt: skip
_RANDOM_OPERATORS = {
    "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli",
}  # fmt: skip
# Extra numbers in each stream. A lossy file may draw more than the model did, if sizes follow from values.
_SPARE_NUMBERS = 4099
# Keeps a replayed choice away from the threshold at which rounding would flip it.
_MARGIN = 0.02
# Ends a random node's name if the graph's order is not the one in which the model draws.
_DRAW_NUMBER = re.compile(r"#draw(\d+)$")


class _Stream(IntEnum):
    """The distributions of the replayed numbers, in the order of the inputs that hold them."""

    NORMAL = 0
    UNIFORM = 1
    GUMBEL = 2


def is_random(node: ir.Node) -> bool:
    """Whether the node may draw random numbers. A Dropout may if it has a third input, `training_mode`."""
    return node.op_type in _RANDOM_OPERATORS or (node.op_type == "Dropout" and len(node.inputs) > 2)


def random_nodes(graph: ir.Graph) -> list[ir.Node]:
    """The nodes that may draw random numbers, in subgraphs too."""
    return [node for node in graph.all_nodes() if is_random(node)]


def set_seed(node: ir.Node, seed: int) -> None:
    """Give a random node its `seed`, which is an integer only for Dropout."""
    if node.op_type == "Dropout":
        node.attributes["seed"] = ir.AttrInt64("seed", seed)
    else:
        node.attributes["seed"] = ir.AttrFloat32("seed", float(seed))


def seed_nodes(graph: ir.Graph) -> None:
    """Number the random nodes by their seeds, in the order in which the model draws.

    This is for the passes: calibration is then repeatable, and no two random nodes are merged as equal.
    """
    for seed, node in enumerate(sorted(random_nodes(graph), key=_draw_number), 1):
        set_seed(node, seed)


def unseed_nodes(graph: ir.Graph) -> None:
    """Undo `seed_nodes`. If the passes have reordered the random nodes, their names record the old order."""
    nodes = [node for node in random_nodes(graph) if "seed" in node.attributes]
    seeds = [int(node.attributes.pop("seed").value) for node in nodes]
    is_reordered = seeds != sorted(seeds)
    for node, seed in zip(nodes, seeds, strict=True):
        node.name = _DRAW_NUMBER.sub("", name_of(node))
        if is_reordered:
            node.name += f"#draw{seed}"


def add_draw_inputs(graph: ir.Graph, dtypes: dict[str, ir.DataType]) -> None:
    """Make the random nodes read from the streams, which become the graph's last inputs.

    A new last output tells how many numbers were read. `dtypes` has the values' element types by name.
    """
    for body in (graph, *graph.subgraphs()):
        _sort_by_draw_number(body)
    _ReplayDraws(graph, dtypes).apply()


def draw_streams(draws: Sequence[Draw]) -> list[torch.Tensor]:
    """The inputs for `add_draw_inputs`: normal, uniform and Gumbel numbers from which these draws follow.

    A draw has its place in all three streams. Two of them hold unrelated numbers there, so that a node of the
    wrong kind gives wrong outputs.
    """
    generator = torch.Generator().manual_seed(0)
    segments = []
    for draw in draws:
        if not draw.is_live:
            continue
        origin = _numbers_behind(draw, generator)
        if origin is None:
            continue
        stream, numbers = origin
        segment = _unrelated_numbers(numbers.numel(), generator)
        segment[stream] = numbers.flatten().float()
        segments.append(segment)
    segments.append(_unrelated_numbers(_SPARE_NUMBERS, generator))
    return [torch.cat(stream_segments) for stream_segments in zip(*segments, strict=True)]


def _draw_number(node: ir.Node) -> int:
    """The number that `unseed_nodes` has put in the node's name, or else 0."""
    match = _DRAW_NUMBER.search(name_of(node))
    return int(match[1]) if match else 0


def _sort_by_draw_number(graph: ir.Graph) -> None:
    """Move each random node, with the nodes that it needs, into the order in which the model draws."""
    if not any(_draw_number(node) for node in graph):
        return
    positions = {node: position for position, node in enumerate(graph)}
    order: list[ir.Node] = []
    for node in sorted(filter(is_random, graph), key=_draw_number):
        order += sorted(_with_ancestors(node, skipping=order), key=positions.__getitem__)
    placed = set(order)
    order += [node for node in graph if node not in placed]
    # Appending a node that the graph has moves it to the end.
    graph.extend(order)


def _with_ancestors(node: ir.Node, skipping: Iterable[ir.Node]) -> set[ir.Node]:
    """The node, and those of its own graph that it depends on."""
    skipped = set(skipping)
    needed: set[ir.Node] = set()
    pending = [node]
    while pending:
        current = pending.pop()
        if current in needed or current in skipped:
            continue
        needed.add(current)
        for reader in with_inner_nodes(current):
            for value in inputs_of(reader):
                producer = value.producer()
                if producer is not None and producer.graph is node.graph:
                    pending.append(producer)
    return needed


class _ReplayDraws(StatefulEdit):
    """Replaces each random node. The state is the offset in the streams up to which they have been read."""

    def __init__(self, graph: ir.Graph, dtypes: dict[str, ir.DataType]) -> None:
        super().__init__(graph, np.array(0, np.int64))
        self._dtypes = dtypes
        self._streams = [
            ir.val(f"weightsmith_{stream.name.lower()}", ir.DataType.FLOAT, ir.Shape([None]))
            for stream in _Stream
        ]
        graph.inputs.extend(self._streams)

    def visit(self, node: ir.Node, state: ir.Value) -> ir.Value:
        # onnxruntime computes Bernoulli from a definition that has the odds reversed. Replaying it would hide
        # that, so it stays, and the file fails the check.
        if not is_random(node) or node.op_type == "Bernoulli":
            return state
        editor = self.editor
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        if node.inputs:
            shape = editor.op("Shape", node.inputs[0])
        else:
            shape = editor.literal(attributes["shape"], np.int64)
        dtype = attributes.get("dtype") or self._dtypes.get(name_of(node.outputs[0]), ir.DataType.FLOAT)

        if node.op_type == "Multinomial":
            outputs, offset = self._multinomial(node, shape, state)
            dtype = attributes.get("dtype", ir.DataType.INT32)
        elif node.op_type == "Dropout":
            outputs, offset = self._dropout(node, shape, state)
        else:
            outputs, offset = self._normal_or_uniform(node.op_type, attributes, shape, state)
        outputs[0] = editor.op("Cast", outputs[0], to=dtype)
        editor.replace(node, outputs)
        return offset

    # Each of these returns the values that stand for the node's outputs, and the offset after its numbers.

    def _normal_or_uniform(
        self, operator: str, attributes: dict[str, Any], shape: ir.Value, start: ir.Value
    ) -> tuple[list[ir.Value], ir.Value]:
        if "Normal" in operator:
            stream = _Stream.NORMAL
            shift = attributes.get("mean", 0.0)
            scale = attributes.get("scale", 1.0)
        else:
            stream = _Stream.UNIFORM
            shift = attributes.get("low", 0.0)
            scale = attributes.get("high", 1.0) - shift
        numbers, end = self._read(stream, shape, start)
        scaled = self.editor.op("Mul", numbers, self.editor.literal(scale))
        return [self.editor.op("Add", scaled, self.editor.literal(shift))], end

    def _multinomial(
        self, node: ir.Node, shape: ir.Value, start: ir.Value
    ) -> tuple[list[ir.Value], ir.Value]:
        """The Gumbel-max trick: the largest of the log-probabilities plus Gumbel numbers is a sample."""
        op = self.editor.op
        sample_size = self.editor.literal([node.attributes.get_int("sample_size", 1)], np.int64)
        gumbel, end = self._read(_Stream.GUMBEL, op("Concat", sample_size, shape, axis=0), start)
        scores = op("Add", op("Cast", node.inputs[0], to=ir.DataType.FLOAT), gumbel)
        return [op("Transpose", op("ArgMax", scores, axis=2, keepdims=0))], end

    def _dropout(self, node: ir.Node, shape: ir.Value, start: ir.Value) -> tuple[list[ir.Value], ir.Value]:
        op = self.editor.op
        one = self.editor.literal(1)
        data, ratio, is_training = [op("Cast", value, to=ir.DataType.FLOAT) for value in node.inputs]
        keep_probability = op("Sub", one, op("Mul", ratio, is_training))
        uniform, end = self._read(_Stream.UNIFORM, shape, start)
        mask = op("Less", uniform, keep_probability)
        result = op("Div", op("Mul", data, op("Cast", mask, to=ir.DataType.FLOAT)), keep_probability)
        # A dropout that is off draws nothing.
        end = op("Where", op("Less", keep_probability, one), end, start)
        if len(node.outputs) > 1 and node.outputs[1].name:
            return [result, mask], end
        node.resize_outputs(1)
        return [result], end

    def _read(self, stream: _Stream, shape: ir.Value, start: ir.Value) -> tuple[ir.Value, ir.Value]:
        """A tensor of this shape from the stream, which wraps around at its end, and the offset after it."""
        op = self.editor.op
        source = self._streams[stream]
        end = op("Add", start, op("Size", op("ConstantOfShape", shape)))
        positions = op("Range", start, end, self.editor.literal(1, np.int64))
        numbers = op("Gather", source, op("Mod", positions, op("Size", source)))
        return op("Reshape", numbers, shape), end


def _unrelated_numbers(size: int, generator: torch.Generator) -> list[torch.Tensor]:
    """New random numbers for each stream."""
    uniform, for_gumbel = torch.rand(2, size, generator=generator).clamp(min=1e-9)
    normal = torch.randn(size, generator=generator)
    gumbel = -(-for_gumbel.log()).log()
    return [normal, uniform, gumbel]


def _numbers_behind(draw: Draw, generator: torch.Generator) -> tuple[_Stream, torch.Tensor] | None:
    """The stream, and the numbers in it that give this draw. None if the operator can't be replayed."""
    arguments = draw.arguments
    drawn = draw.result.double()
    match draw.operator.removesuffix("_like"):
        case "randn" | "normal":
            standardized = (drawn - arguments.get("mean", 0)) / arguments.get("std", 1)
            return _Stream.NORMAL, standardized.nan_to_num(0, 0, 0)
        case "rand" | "uniform":
            low = arguments.get("from", 0)
            return _Stream.UNIFORM, (drawn - low) / (arguments.get("to", 1) - low)
        case "exponential":
            return _Stream.UNIFORM, -(-drawn * arguments["lambd"]).expm1()
        case "randint":
            low = arguments.get("low", 0)
            return _Stream.UNIFORM, (drawn - low + 0.5) / (arguments["high"] - low)
        case "bernoulli":
            probability = arguments["p"] if "p" in arguments else arguments["self"]
            return _Stream.UNIFORM, _uniform_behind_mask(drawn, probability, generator)
        case "native_dropout":
            return _Stream.UNIFORM, _uniform_behind_mask(drawn, 1 - arguments["p"], generator)
        case "multinomial":
            return _Stream.GUMBEL, _gumbel_behind_choices(arguments["self"], draw.result, generator)
    return None


def _uniform_behind_mask(mask: torch.Tensor, probability: Any, generator: torch.Generator) -> torch.Tensor:
    """Uniform numbers that are below `probability` just where the mask is set."""
    fraction = _MARGIN / 2 + (1 - _MARGIN) * torch.rand(mask.shape, generator=generator)
    return torch.where(mask > 0, probability * fraction, probability + (1 - probability) * fraction)


def _gumbel_behind_choices(
    weights: torch.Tensor, chosen: torch.Tensor, generator: torch.Generator
) -> torch.Tensor:
    """Gumbel numbers for each sample, row and class, with which the chosen class has the highest score."""
    log_weights = weights.reshape(-1, weights.shape[-1]).double().clamp(min=1e-300).log()
    winners = chosen.reshape(len(log_weights), -1).T[..., None]
    shape = (len(winners), *log_weights.shape)

    def draw_scores() -> torch.Tensor:
        return log_weights - torch.empty(shape, dtype=torch.float64).exponential_(generator=generator).log()

    best = draw_scores().amax(-1, keepdim=True)
    # The other classes' scores are drawn on the condition that they stay below the winner's.
    others = -torch.logaddexp(-best, -draw_scores())
    return others.scatter(-1, winners, best + 5 * _MARGIN) - log_weights
