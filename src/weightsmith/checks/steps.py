"""Cases that take outputs as inputs: the next step of a model with state, and the next graph of a chain."""

import dataclasses
from collections.abc import Mapping

import torch

from weightsmith.checks.sizes import Varied
from weightsmith.errors import WeightsmithError
from weightsmith.models.inputs import Case, Tensors, shape_at
from weightsmith.models.kinds.base import Batches
from weightsmith.models.ports import fits
from weightsmith.models.runner import ModelRunner
from weightsmith.schema.dims import derive


def generates(model: ModelRunner) -> bool:
    """Whether the model goes on from its own answers, as a language model does, and not from new samples."""
    batches = model.inputs.batches
    return bool(model.spec.feeds and batches and type(batches).following is not Batches.following)


def next_step(
    model: ModelRunner, varied: Varied, case: Case, outputs: Tensors, upcoming: Case
) -> Case | None:
    """`upcoming`, with the state from the outputs of `case`. None if that is too large for the file."""
    state = {fed: outputs[name] for name, fed in model.spec.feeds.items()}
    for name, fed in model.spec.feeds.items():
        require_fit(model, fed, outputs[name], f"outputs.{name}.feeds")
    given = state | _next_inputs_of_kind(model, case, outputs)
    dims = dims_of(model, upcoming.dims, given)
    if not takes(model, varied, dims):
        return None

    inputs = upcoming.inputs | given
    # An input may grow with the state, as a mask does.
    resized = [name for name, spec in model.tensors.items() if inputs[name].shape != shape_at(spec, dims)]
    if any(name in upcoming.received for name in resized):
        return None
    if resized:
        remade = model.inputs.case(dims, case.step + 1, upcoming.rows).inputs
        inputs |= {name: remade[name] for name in resized if name not in given}
    return dataclasses.replace(upcoming, dims=dims, inputs=inputs, step=case.step + 1)


def dims_of(model: ModelRunner, dims: Mapping[str, int], inputs: Tensors) -> dict[str, int]:
    """`dims`, with the sizes that these inputs have."""
    sizes = dict(dims)
    for name, tensor in inputs.items():
        axes = zip(model.tensors[name].axes, tensor.shape, strict=True)
        sizes |= {axis: size for axis, size in axes if isinstance(axis, str)}
    return derive(model.spec.dims, sizes)


def takes(model: ModelRunner, varied: Varied, dims: Mapping[str, int]) -> bool:
    """Whether a file whose dynamic dimensions are `varied` is for these sizes."""
    example = model.example().dims
    if varied is not None and any(dims[name] != example[name] for name in example if name not in varied):
        return False
    return all(allowed.includes(dims[name]) for name, allowed in model.spec.size_ranges.items())


def require_fit(model: ModelRunner, name: str, output: torch.Tensor, key: str) -> None:
    """Raise unless the output has the dtype and shape of the input `name`. `key` is what connects them."""
    spec = model.tensors[name]
    dtype = str(output.dtype).removeprefix("torch.")
    if dtype != spec.dtype or not fits(spec.axes, output.shape, {}):
        raise WeightsmithError(
            f"{key}: the output is {dtype} {list(output.shape)}, "
            f"and the input '{name}' takes {spec.dtype} {list(spec.axes)}"
        )


def _next_inputs_of_kind(model: ModelRunner, case: Case, outputs: Tensors) -> Tensors:
    """What the recipe's kind gives the next step besides the state, such as the token that was predicted."""
    if model.inputs.batches is None:
        return {}
    following = model.inputs.batches.following(case.inputs, outputs)
    fed = set(model.spec.feeds.values())
    names = [name for name in model.tensors if name in following and name not in fed]
    return {name: following[name].to(case.inputs[name].dtype) for name in names}
