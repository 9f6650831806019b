"""How much of a file's error is explained by rounding in a mixture of experts.

Where a router's scores nearly tie, rounding sends a token to another expert, and its logits change by far
more than the rounding. How often that happens depends on the model. So it is measured: the source model is
run again with its activations rounded as llama.cpp rounds them.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

# The file also has rounded weights, and which tokens are rerouted is a matter of chance.
_MARGIN = 3
# A larger error can't be told from that of a wrong file.
_LARGEST = 0.5
# The share of tokens that a few ties can move. A rerouted token also moves those that attend to it.
_FEW_TOKENS = 0.15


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

    def share_over(self, tolerance: float) -> float:
        """The share of tokens whose own relative error is over the tolerance."""
        pairs = zip(self._errors, self._norms, strict=True)
        return sum(error > tolerance * norm for error, norm in pairs) / len(self._errors)


def explained_error(file: TokenErrors, rounded_source: TokenErrors, tolerance: float) -> float:
    """The tolerance for all tokens together, where `tolerance` is the one for a dense model."""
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
