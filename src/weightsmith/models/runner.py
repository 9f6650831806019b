"""Runs one graph of a loaded model on flat, named tensors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import torch

from weightsmith.errors import WeightsmithError, listing
from weightsmith.models.batches import Batches
from weightsmith.models.binding import Binding
from weightsmith.models.data import Samples, open_data
from weightsmith.models.inputs import (
    Case,
    Tensors,
    batch_size,
    filled_input,
    fit_samples,
    random_input,
    shape_at,
)
from weightsmith.models.outputs import name_outputs
from weightsmith.models.seeding import seeded
from weightsmith.models.session import ModelSession
from weightsmith.models.targets import UserCodeError, user_code
from weightsmith.models.torch_interop import from_torch
from weightsmith.schema.base import Data
from weightsmith.schema.dims import derive, example_sizes
from weightsmith.schema.kind import FROM_KIND
from weightsmith.schema.model import ModelSpec
from weightsmith.tensors.digests import data_digest
from weightsmith.tensors.weights import Weights

T = TypeVar("T")

# From inputs to outputs, both flat, under the recipe's names and in its order.
Runner = Callable[[Tensors], Tensors]


class ModelRunner:
    def __init__(self, session: ModelSession, spec: ModelSpec, root: Path) -> None:
        self.session = session
        self.spec = spec
        self.root = root
        self.tensors = spec.tensors
        # Every call starts from this seed.
        self.seed = spec.seed
        # What decides the outputs for given tensors, besides the model.
        outputs = {name: spec.output(name).at for name in spec.outputs}
        self._identity = data_digest(
            msgspec.json.encode([spec.call, _structure(spec.inputs), outputs]).decode()
        )

    @property
    def module(self) -> torch.nn.Module:
        """The source model, or inside `holding` the one with those weights."""
        return self.session.module

    @cached_property
    def data(self) -> dict[str, Samples]:
        """The real samples, for the inputs that have any."""
        data = {name: spec.data for name, spec in self.tensors.items() if spec.data}
        own = self.open_data({name: each for name, each in data.items() if each != FROM_KIND})
        if (batches := self.batches) is None or not batches.is_real:
            return own
        # These entries only give the number of samples. `case` asks the kind for the tensors.
        shapes = {name: (batches.count, *[0] * (len(self.tensors[name].axes) - 1)) for name in data}
        return {name: Samples(name, shapes[name], None, batches.files) for name in data} | own

    @cached_property
    def batches(self) -> Batches | None:
        """What makes the inputs that come from the recipe's kind."""
        if all(spec.data != FROM_KIND for spec in self.tensors.values()):
            return None
        with self._of_source():
            return self.session.kind.batches(lambda: self.module, self.spec)

    def own_sizes(self, rows: Sequence[int]) -> dict[str, int]:
        """The sizes that the kind's samples at `rows` have along named axes."""
        with self._of_source():
            shapes = self.batches.shapes(rows) if self.batches else {}
        known = (zip(self.tensors[n].axes, shapes[n], strict=False) for n in shapes if n in self.tensors)
        return {axis: size for axes in known for axis, size in axes if isinstance(axis, str)}

    @contextmanager
    def _of_source(self) -> Iterator[None]:
        with self.session.as_source(), self.isolated():
            yield

    def open_data(self, data: Mapping[str, Data]) -> dict[str, Samples]:
        def opened(name: str) -> Samples:
            # A function may draw its samples at random.
            with seeded(self.spec.seed):
                return open_data(data[name], name, self.root)

        return {name: opened(name) for name in data}

    def holding(self, weights: Weights) -> AbstractContextManager[None]:
        """Run a new model with these weights for the length of a block."""
        return self.session.holding(weights)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Around `call`: it is seeded, without gradients, and leaves nothing on the model."""
        # Attention's fused path has no ONNX operator, and calls none of its submodules.
        fused = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with self.session.restoring(), seeded(self.seed), torch.no_grad():
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fused)

    @contextmanager
    def reseeded(self, salt: int) -> Iterator[None]:
        """Calls in the block draw other noise. Don't ask for a `reference` in it, which would be kept."""
        self.seed = (self.spec.seed + salt) % 2**32
        try:
            yield
        finally:
            self.seed = self.spec.seed

    def call(self, *inputs: torch.Tensor, module: torch.nn.Module | None = None) -> Any:
        """The callee's own result, with nothing around the call. `module` stands in for the model."""
        positional, keywords = self.binding.arguments(inputs)
        return self._callee(self.module if module is None else module)(*positional, **keywords)

    @cached_property
    def binding(self) -> Binding:
        return Binding(self._callee(self.module), self.spec.inputs)

    def result(self, inputs: Tensors) -> Any:
        """What the call returns, before outputs are picked from it."""
        tensors, binding = [inputs[name] for name in self.tensors], self.binding
        try:
            with self.isolated(), user_code("running the model"):
                return self.call(*(tensor.clone() for tensor in tensors))
        except UserCodeError as error:
            passed = binding.describe(self.spec.call or "forward", tensors)
            raise UserCodeError(f"{error}{passed}") from error.__cause__

    def run(self, inputs: Tensors) -> Tensors:
        """The outputs under the weights that the model holds now."""
        outputs = name_outputs(self.result(inputs), self.spec.outputs)
        return {name: tensor.detach().clone() for name, tensor in outputs.items()}

    def reference(self, case: Case) -> Tensors:
        """The source model's outputs, computed once for all artifacts."""
        return self.session.references[self.record(case)]

    def record(self, case: Case) -> str:
        """Compute the source model's outputs, and return their key in the session's references."""
        key = self.key(case)
        if key not in self.session.references:
            with self.session.as_source():
                self.session.references[key] = self.run(case.inputs)
        return key

    def key(self, case: Case) -> str:
        return data_digest([self._identity, [from_torch(tensor) for tensor in case.inputs.values()]])

    def remembered(self, question: Any, answer: Callable[[], T]) -> T:
        """Something about the source model, worked out once for all artifacts."""
        key = data_digest([self._identity, question])
        if key not in self.session.remembered:
            with self.session.as_source():
                self.session.remembered[key] = answer()
        found: T = self.session.remembered[key]
        return found

    def parameter_dtypes(self) -> set[torch.dtype]:
        return self.remembered("dtypes", lambda: {each.dtype for each in self.module.parameters()})

    def example(self) -> Case:
        """The inputs at the example size."""
        return self._example

    @cached_property
    def _example(self) -> Case:
        # A kind needs the model to make them, which may have been let go by the next time.
        return self.case(example_sizes({name: self.spec.dims[name] for name in self.spec.named_dims}))

    def case(
        self,
        dims: Mapping[str, int],
        draw: int = 0,
        rows: Sequence[int] = (),
        data: Mapping[str, Samples] | None = None,
    ) -> Case:
        """Inputs of these sizes: from the samples at `rows`, or else their `draw`th batch, or noise."""
        sizes = derive(self.spec.dims, dims)
        sizes = {name: sizes[name] for name in self.spec.named_dims}
        data = self.data if data is None else data
        inputs, made = {}, self._made_by_kind(sizes, draw, rows)
        for name, spec in self.tensors.items():
            shape = shape_at(spec, sizes)
            if name in made and not (name in data and data[name].read):
                inputs[name] = made[name]
            elif name in data:
                count = batch_size(data[name], shape)
                taken = [rows[n % len(rows)] if rows else draw * count + n for n in range(count)]
                inputs[name] = fit_samples(data[name], spec, shape, name, taken)
            elif spec.fill is not None:
                inputs[name] = filled_input(spec, sizes)
            else:
                inputs[name] = random_input(spec, shape, name, self.spec.seed, draw)
        return Case(sizes, inputs, tuple(rows))

    def _made_by_kind(self, sizes: Mapping[str, int], draw: int, rows: Sequence[int]) -> Tensors:
        if self.batches is None:
            return {}
        shapes = {name: shape_at(spec, sizes) for name, spec in self.tensors.items()}
        wanted = {name: spec for name, spec in self.tensors.items() if spec.data == FROM_KIND}
        count = shapes[next(iter(wanted))][0]
        taken = [
            (rows[n % len(rows)] if rows else draw * count + n) % self.batches.count for n in range(count)
        ]
        with self._of_source():
            made = self.batches.make(taken, shapes)
        for name in wanted:
            if name not in made or made[name].shape != shapes[name]:
                raise WeightsmithError(
                    f"the samples don't fit the input '{name}', which is {list(shapes[name])}. "
                    "Leave it to the kind, or give it `data`, `range` or `fill`."
                )
        return {name: made[name].to(getattr(torch, spec.dtype)).contiguous() for name, spec in wanted.items()}

    def _callee(self, module: torch.nn.Module) -> Any:
        if self.spec.call and (own := self.session.kind.callee(module, self.spec.call)):
            return own
        try:
            return attrgetter(self.spec.call)(module) if self.spec.call else module
        except AttributeError:
            children = listing((name for name, _ in module.named_children()), 12)
            raise WeightsmithError(
                f"call: the model has no method or submodule '{self.spec.call}'. "
                f"Its submodules are: {children}"
            ) from None


def _structure(inputs: Mapping[str, Any]) -> Any:
    """The names, nesting and constants, without what only says which tensors are tried."""
    return {
        name: [repr(spec.value), spec.tuple_ is None, spec.dict_ is None, _structure(spec.children)]
        for name, spec in inputs.items()
    }
