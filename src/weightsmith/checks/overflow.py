"""Finding the components of a model that overflow in float16, before any is cast."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from weightsmith.checkpoints.components import of_component
from weightsmith.models.cpu_only import on_device
from weightsmith.models.half import rounding_to
from weightsmith.models.interception import RecordedCall, in_type_of, intercepting, recorder
from weightsmith.models.kinds.components import ComponentKind
from weightsmith.models.outputs import flatten
from weightsmith.models.placement import on_host, torch_threads
from weightsmith.models.seeding import seeded
from weightsmith.models.session import ModelInstance, ModelSession
from weightsmith.models.targets import UserCodeError, user_code
from weightsmith.models.value_flow import tensors_in
from weightsmith.tensors.tensor import Tensor

# Rounding explains far less. An overflow doesn't always end in NaN: a norm divides by infinity, and gives 0.
_HARMFUL = 0.1


def overflowing_components(
    session: ModelSession, model: ModelInstance, kind: ComponentKind[Any], weights: Mapping[str, Tensor]
) -> list[str]:
    """The components that give wrong results in float16. `model` has these weights, in float32.

    The whole model is run once. Then each component in turn is loaded in float16, and repeats its first and
    last calls. So its verdict doesn't depend on the rounding in the others.
    """
    placement = model.placement
    overflowing = []
    # The answer is a yes or a no, far from the last bits in which the number of threads shows.
    with torch_threads(session.machine.threads), seeded(session.spec.seed), torch.no_grad():
        for name, calls in _calls_by_component(model, kind).items():
            tensors = of_component(weights, name)
            if not tensors:
                continue
            with session.loading():
                component = kind.load_component(name, tensors, torch.float16).eval()
            placement.place(component)
            with on_device(placement.device):
                if not all(_is_right_in_half(component, method, call) for method, call in calls):
                    overflowing.append(name)
    return overflowing


def _calls_by_component(
    model: ModelInstance, kind: ComponentKind[Any]
) -> dict[str, list[tuple[str, RecordedCall]]]:
    recorded: dict[tuple[str, str], list[RecordedCall]] = {}
    module = model.module
    with model.restoring(), ExitStack() as stack:
        for name, component in module.named_children():
            for method in kind.entry_methods:
                if hasattr(component, method):
                    calls = recorded.setdefault((name, method), [])
                    stack.enter_context(intercepting(component, method, recorder(calls)))
        with on_device(model.placement.device), user_code("running the model"):
            kind.run_built_in_samples(module)
    by_component: dict[str, list[tuple[str, RecordedCall]]] = {}
    for (name, method), calls in recorded.items():
        for call in (*calls[:1], *calls[1:][-1:]):
            by_component.setdefault(name, []).append((method, call))
    return by_component


def _is_right_in_half(component: torch.nn.Module, method: str, call: RecordedCall) -> bool:
    args, kwargs = in_type_of(component, (call.args, call.kwargs))
    try:
        with user_code("running it in float16"), rounding_to(torch.float16):
            result = getattr(component, method)(*args, **kwargs)
    except UserCodeError:
        # torch refuses to convert a number that is too large for the type.
        return False
    for found, expected in zip(_float_tensors(result), _float_tensors(call.result), strict=True):
        is_finite = expected.isfinite()
        error = (found - expected)[is_finite].norm()
        if not error <= _HARMFUL * expected[is_finite].norm():
            return False
    return True


def _float_tensors(result: Any) -> list[torch.Tensor]:
    """The floating tensors of a result in float64, with those that an object in it holds."""
    values = result.values() if isinstance(result, Mapping) else tensors_in(result) or [result]
    tensors = []
    for value in values:
        held = value if isinstance(value, torch.Tensor) else getattr(value, "__dict__", value)
        tensors += [tensor for _, tensor in flatten(held) if tensor.is_floating_point()]
    return [on_host(tensor).double() for tensor in tensors]
