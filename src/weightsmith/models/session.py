"""A model that is made and loaded once, and then serves all the artifacts of its recipe."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.models.bridge import from_state_dict
from weightsmith.models.loading import load_leniently, load_strictly
from weightsmith.models.targets import instantiate, user_code
from weightsmith.schema.model import ModelSpec
from weightsmith.tensors.weights import Weights


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed one call, and then let the caller's streams go on: a metric may draw its data from them."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    seed_everything(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


class ModelSession:
    def __init__(self, spec: ModelSpec, source: Weights | None) -> None:
        """Make the model, and load `source` into it. Without one it keeps its constructor's weights."""
        if spec.model is None:
            raise WeightsmithError("this needs the model: add `model: {_target_: ...}` to the recipe")
        # Sums change in their last bits with the number of threads, so the recipe fixes it.
        torch.set_num_threads(spec.threads)
        seed_everything(spec.seed)
        module = instantiate(spec.model, "model")
        if not isinstance(module, torch.nn.Module):
            raise WeightsmithError(
                f"model: {spec.model['_target_']} returned a {type(module).__name__}, not a torch.nn.Module"
            )
        self.module = module
        if hollow := [name for name, parameter in module.named_parameters() if parameter.is_meta]:
            raise WeightsmithError(
                f"model: {spec.model['_target_']} leaves {listing(hollow, 3)} on the meta device, where no "
                "weights can be loaded. Make the model on the CPU."
            )
        if source is not None:
            load_strictly(module, source, spec.load)
        with user_code("model.eval()"):
            module.cpu()
            module.eval()
        self._source_names = set(module.state_dict() if source is None else source)
        self._buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        self._versions = self._parameter_versions()
        # Outputs and scores of the source model, by a digest of what was asked.
        self.remembered: dict[str, Any] = {}

    def weights(self) -> Weights:
        # A copy, because a forward pass may write to buffers while these are still being read.
        return from_state_dict(copy.deepcopy(self.module.state_dict()))

    def is_pristine(self) -> bool:
        """Whether running the model has left it as it was loaded, so that another job can use it."""
        buffers = dict(self.module.named_buffers())
        return (
            self._versions == self._parameter_versions()
            and buffers.keys() == self._buffers.keys()
            and all(_same(buffers[name], saved) for name, saved in self._buffers.items())
        )

    @contextmanager
    def holding(self, weights: Weights) -> Iterator[None]:
        """Swap other weights in. Floating tensors that the source had and these lack become NaN."""
        state = self.module.state_dict(keep_vars=True)
        tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
        extras = copy.deepcopy({name: value for name, value in state.items() if name not in tensors})
        saved = {id(tensor): (tensor, tensor.data) for tensor in tensors.values()}
        untouched = self._versions == self._parameter_versions()
        try:
            for tensor, data in saved.values():
                tensor.data = data.clone()
            # Through the model's own loading, so that its hooks see the names that they expect.
            missing, unexpected = load_leniently(self.module, weights)
            if strangers := [
                name for name in unexpected if name in weights and name not in self._source_names
            ]:
                raise CheckError(
                    f"it holds tensors that neither the source nor the model has: {listing(strangers)}"
                )
            dropped = {id(tensors[name]) for name in self._source_names if name in tensors}
            for name in missing:
                if name in tensors and id(tensors[name]) in dropped and tensors[name].is_floating_point():
                    tensors[name].data.fill_(float("nan"))
            yield
        finally:
            for tensor, data in saved.values():
                tensor.data = data
            for name, value in extras.items():
                owner, _, leaf = name.rpartition(".")
                if leaf == "_extra_state":
                    self.module.get_submodule(owner).set_extra_state(value)
            if untouched:
                self._versions = self._parameter_versions()

    def _parameter_versions(self) -> list[tuple[int, int]]:
        return [(id(parameter), parameter._version) for parameter in self.module.parameters()]


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.layout != torch.strided:
        return True
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    # A buffer may hold NaN for "not set yet", and NaN equals nothing.
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())
