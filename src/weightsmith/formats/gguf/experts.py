"""What the check of a mixture of experts adds to that of a dense model.

Where a router's scores nearly tie, rounding sends a token to another expert, and its logits change by far
more than the rounding. How often that happens depends on the model. So it is measured: the source model is
run again with its activations rounded as llama.cpp rounds them.

A wrong expert also moves only a few tokens, or none of the samples'. So the experts' weights are compared.
"""

import math
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.formats.gguf.files import open_gguf
from weightsmith.models.placement import on_host
from weightsmith.models.torch_interop import to_torch
from weightsmith.progress import counting
from weightsmith.tensors.tensor import ArrayTensor, Tensor, rechunk

# The file also has rounded weights, and which tokens are rerouted is a matter of chance.
_MARGIN = 3
# A larger error can't be told from that of a wrong file.
_LARGEST = 0.5
# The share of tokens that a few ties can move. A rerouted token also moves those that attend to it.
_FEW_TOKENS = 0.15


def compare_experts(path: Path, module: torch.nn.Module, layers: int, tolerance: float) -> None:
    """Raise CheckError unless each expert has its weights in `module`, the model that transformers loads."""
    blocks: list[Any] = [
        part for part in module.modules() if hasattr(getattr(part, "experts", None), "gate_up_proj")
    ]
    if len(blocks) != layers:
        raise WeightsmithError(
            f"{type(module).__name__} holds its experts differently from transformers' own class, whose "
            "computation llama.cpp has. Build the file without the model's own code."
        )
    tensors = open_gguf(path).tensors
    with torch.no_grad(), counting(layers) as advance:
        for layer, block in enumerate(blocks):
            gate, up = block.experts.gate_up_proj.chunk(2, dim=1)
            stacks = {"gate_exps": gate, "up_exps": up, "down_exps": block.experts.down_proj}
            # A router has a row for each expert.
            for part, stack in ({"gate_inp": block.gate.weight} | stacks).items():
                name = f"blk.{layer}.ffn_{part}.weight"
                _compare_stack(name, tensors[name], stack, tolerance)
            advance(1)


def _compare_stack(name: str, stored: Tensor, stack: torch.Tensor, tolerance: float) -> None:
    for expert, chunk in enumerate(rechunk(stored.chunks(), stored.size // len(stack))):
        actual = to_torch(ArrayTensor(chunk, stored.dtype))
        # The cast may flush an unused expert's tiny weights to zero, or clamp a large one.
        expected = on_host(stack[expert]).flatten().to(actual.dtype).nan_to_num().float()
        if not (expected - actual).norm() <= tolerance * expected.norm():
            raise CheckError(f"expert {expert} of its {name} is not the source model's")


class TokenErrors:
    """The error of each token's logits."""

    def __init__(self) -> None:
        self._errors: list[float] = []
        self._norms: list[float] = []

    def add(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        """Add one prompt's logits, which have a row for each token."""
        for actual_row, expected_row in zip(actual, expected, strict=True):
            self._errors.append(float((actual_row - expected_row).norm()))
            self._norms.append(float(expected_row.norm()))

    def pooled(self) -> float:
        """The relative L2 error of all tokens together."""
        return math.hypot(*self._errors) / max(math.hypot(*self._norms), 1e-30)

    def median(self) -> float:
        """The relative error of a typical token."""
        return statistics.median(self._relative())

    def share_over(self, tolerance: float) -> float:
        """The share of tokens whose own relative error is over the tolerance."""
        return statistics.mean(error > tolerance for error in self._relative())

    def _relative(self) -> list[float]:
        return [error / max(norm, 1e-30) for error, norm in zip(self._errors, self._norms, strict=True)]


def explained_error(file: TokenErrors, rounded_source: TokenErrors, tolerance: float) -> float:
    """The tolerance for all tokens together, where `tolerance` is the one for a dense model."""
    if file.median() > max(_MARGIN * rounded_source.median(), tolerance):
        # Rerouting moves some tokens far, and can't explain an error that most of them have.
        return tolerance
    explained = min(_MARGIN * rounded_source.pooled(), _LARGEST)
    if file.share_over(tolerance) <= _FEW_TOKENS:
        # The source may have met no tie by chance. The share of rerouted tokens grows in step with the
        # rounding, and so the pooled error with its square root.
        return max(explained, math.sqrt(tolerance))
    return max(explained, tolerance)


@contextmanager
def rounding_activations(module: torch.nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Meanwhile, the input of each of the module's matrix products is rounded to `dtype`."""

    def round_input(_: torch.nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        if not arguments or not arguments[0].is_floating_point():
            return arguments
        first, *others = arguments
        return (first.to(dtype).to(first.dtype), *others)

    with ExitStack() as hooks:
        for part in module.modules():
            if any(parameter.ndim > 1 for parameter in part.parameters(recurse=False)):
                hooks.enter_context(part.register_forward_pre_hook(round_input))
        yield
