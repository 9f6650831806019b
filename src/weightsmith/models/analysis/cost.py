"""How much memory and work one call of the model takes, counted and not timed, so that it never varies."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from weightsmith.models.inputs import Case
from weightsmith.models.runner import ModelRunner
from weightsmith.models.targets import user_code
from weightsmith.models.torch_internals import base_of
from weightsmith.models.value_flow import CallWatcher, Labels, TorchCall, tensors_in

# In multiply-adds: what a call of a torch function takes by itself, and what one element of a result does.
_WORK_PER_CALL = 50_000
_WORK_PER_ELEMENT = 20
# Comparing an output in float64 takes about this many times the memory that computing it does.
_COPIES_OF_AN_OUTPUT = 3


@dataclass
class Cost:
    """The part of a call's cost that grows with its inputs."""

    # The bytes of its largest tensor.
    largest: int = 1
    # About how many multiply-adds it takes.
    work: int = 1


def cost_of(model: ModelRunner, case: Case) -> Cost:
    """Run the source model on the case, and count. Raises UserCodeError if it can't be run."""
    return model.remembered(["cost", model.key(case)], lambda source: _count(source, case))


def _count(model: ModelRunner, case: Case) -> Cost:
    inputs = [tensor.clone() for tensor in case.inputs.values()]
    counter = _Counter()
    counter.add(inputs, 0)
    model.bind()
    with model.isolated(), user_code("running the model"):
        with counter:
            result = model.call(*inputs)
        # Compiled code makes its results unseen.
        counter.add(tensors_in(result), 0)
    for output in tensors_in(result):
        counter.add_elements(_COPIES_OF_AN_OUTPUT * output.numel(), 0)
    return counter.cost


class _Counter(CallWatcher):
    def __init__(self) -> None:
        super().__init__()
        self.cost = Cost()
        # A tensor that no call has made is a weight, and so is one that is computed from weights alone.
        self._is_weight = Labels(default=True)

    def handle(self, call: TorchCall) -> Any:
        result = call.run()
        operands = call.tensors()
        weights = [tensor for tensor in operands if self._is_weight[tensor]]
        if operands and len(weights) == len(operands):
            return result
        # Each element of a layer's result takes one row of its weight.
        row = max((math.prod(weight.shape[1:]) for weight in weights), default=0)
        self.add(tensors_in(result), row)
        self.add_elements(_attention_scores(call, operands), _WORK_PER_ELEMENT)
        return result

    def add(self, tensors: list[torch.Tensor], work_per_element: int) -> None:
        for tensor in tensors:
            self._is_weight[tensor] = False
            self.cost.work += _WORK_PER_CALL
            if base_of(tensor) is None or work_per_element:
                self.add_elements(tensor.numel(), max(work_per_element, _WORK_PER_ELEMENT))

    def add_elements(self, count: int, work_per_element: int) -> None:
        self.cost.largest = max(self.cost.largest, 4 * count)
        self.cost.work += count * work_per_element


def _attention_scores(call: TorchCall, operands: list[torch.Tensor]) -> int:
    """How many scores an attention has. torch never holds them all, but most runtimes do."""
    if call.name == "scaled_dot_product_attention":
        query, key = operands[:2]
        return math.prod(query.shape[:-1]) * key.shape[-2]
    if call.name == "multi_head_attention_forward":
        query, key, _, _, heads = call.args[:5]
        return int(math.prod(query.shape[:-1]) * len(key) * heads)
    return 0
