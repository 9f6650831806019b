"""Runs a loaded model on one artifact's inputs."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.models.attributes import restoring_attributes
from weightsmith.models.bridge import from_torch
from weightsmith.models.code_watch import watch
from weightsmith.models.data import load_data
from weightsmith.models.inputs import Case, Tensors, batch_count, fit_samples, random_input, shape_at
from weightsmith.models.outputs import NamedOutputs, name_outputs
from weightsmith.models.session import ModelSession, seed_everything, seeded
from weightsmith.models.targets import UserCodeError, instantiate, user_code
from weightsmith.schema.base import Data
from weightsmith.schema.model import ModelSpec
from weightsmith.tensors.digests import data_digest
from weightsmith.tensors.tensor import Array
from weightsmith.tensors.weights import Weights

# From inputs to outputs, both under the recipe's names and in its order.
Runner = Callable[[Tensors], Tensors]

# How many samples top-1 agreement is measured on.
RANDOM_SAMPLES = 64
MOST_SAMPLES = 1024


class ModelRunner:
    def __init__(self, session: ModelSession, spec: ModelSpec, root: Path) -> None:
        self.session = session
        self.module = session.module
        self.spec = spec
        self._root = root
        self._loaded: dict[str, Array] = {}
        try:
            self._callee = attrgetter(spec.call)(self.module) if spec.call else self.module
        except AttributeError:
            children = listing((name for name, _ in self.module.named_children()), 12)
            raise WeightsmithError(
                f"call: the model has no method or submodule '{spec.call}'. Its submodules are: {children}"
            ) from None
        self._by_keyword = _takes_keywords(self._callee, list(spec.inputs))

    def holding(self, weights: Weights) -> AbstractContextManager[None]:
        """Run with other weights for the length of a block. Ask for references before entering it."""
        return self.session.holding(weights)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Around `call`: it is seeded, without gradients, and leaves nothing on the model."""
        # Attention's fused path has no ONNX operator, and calls none of its submodules.
        fused = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with seeded(self.spec.seed), torch.no_grad(), restoring_attributes(self.module):
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fused)

    def call(self, *inputs: torch.Tensor) -> Any:
        """The callee's own result, with nothing around the call: this is what exporters trace."""
        if self._by_keyword:
            return self._callee(**dict(zip(self.spec.inputs, inputs, strict=True)))
        return self._callee(*inputs)

    def run(self, inputs: Tensors) -> Tensors:
        """The outputs under the weights that the model holds now."""
        outputs = name_outputs(self._result(inputs), list(self.spec.outputs))
        return {name: tensor.detach().clone() for name, tensor in outputs.items()}

    def reference(self, case: Case) -> Tensors:
        """The source model's outputs, computed once for all artifacts."""
        inputs = {name: from_torch(tensor) for name, tensor in case.inputs.items()}
        key = data_digest([self.spec.call, list(self.spec.outputs), inputs])
        if key not in self.session.remembered:
            self.session.remembered[key] = self.run(case.inputs)
        outputs: Tensors = self.session.remembered[key]
        return outputs

    def example(self) -> Case:
        """The inputs at the example size."""
        return self._case(self._example_dims(), 0)

    def cases(self, varied: Sequence[str] | None = None) -> list[Case]:
        """The example, then the other sizes that `dims` gives or implies for the `varied` dimensions.

        Without `varied`, all are, and a dimension that the model can't run at another size is left alone.
        """
        names = [name for name in self.spec.named_dims if varied is None or name in varied]
        listed = {name: sizes for name in names if isinstance(sizes := self.spec.dims[name], tuple)}
        example = self.example()
        self.reference(example)
        cases = [example]
        for index in range(1, max(map(len, listed.values()), default=0)):
            sizes_here = {name: sizes[min(index, len(sizes) - 1)] for name, sizes in listed.items()}
            cases.append(self._case(example.dims | sizes_here, index))
        if implied := [name for name in names if name not in listed]:
            cases += self._implied_cases(example, implied, required=varied is not None)
        return cases

    def draws(self, count: int, cases: Sequence[Case] = ()) -> list[Case]:
        """Further inputs. Up to half change one dimension alone, where `cases` change several at once:
        a frozen ratio of height to width survives doubling both. The others have the example size."""
        example = self._example_dims()
        lone = [example | {name: size} for case in cases for name, size in case.dims.items()]
        seen = [example, *(case.dims for case in cases)]
        drawn: list[Case] = []
        for dims in lone:
            if dims not in seen and len(drawn) < count // 2:
                seen.append(dims)
                case = self._case(dims, len(drawn) + 1)
                with suppress(UserCodeError):
                    self.reference(case)
                    drawn.append(case)
        return drawn + [self._case(example, draw) for draw in range(len(drawn) + 1, count + 1)]

    def samples(self, data: Mapping[str, Data] | None = None) -> list[Case]:
        """Batches of the example size that cover the inputs' data, or `data` in its place, or else noise."""
        dims = self._example_dims()
        shapes = {name: shape_at(spec, dims) for name, spec in self.spec.inputs.items()}
        arrays = {name: self._load(spec, name) for name, spec in (data or {}).items()}
        real = {name: found for name in shapes if (found := arrays.get(name, self._data(name))) is not None}
        batch = max(next((shape[0] for shape in shapes.values() if shape), 1), 1)
        count = max(
            (batch_count(real[name], shapes[name]) for name in real), default=-(-RANDOM_SAMPLES // batch)
        )
        return [self._case(dims, draw, arrays) for draw in range(min(count, -(-MOST_SAMPLES // batch)))]

    def score(self, metric: Mapping[str, Any], run: Runner) -> float:
        """What the user's evaluation function makes of a runner."""
        bare = isinstance(self._result(self.example().inputs), torch.Tensor)
        with watch.separately():
            return self._score(metric, run, bare)

    def source_score(self, metric: Mapping[str, Any]) -> float:
        function = {key: value for key, value in metric.items() if key != "max_drop"}
        key = data_digest([self.spec.call, list(self.spec.inputs), list(self.spec.outputs), function])
        if key not in self.session.remembered:
            self.session.remembered[key] = self.score(metric, self.run)
        return float(self.session.remembered[key])

    def _score(self, metric: Mapping[str, Any], run: Runner, bare: bool) -> float:
        def predict(*positional: Any, **named: Any) -> Any:
            given = dict(zip(self.spec.inputs, positional, strict=False)) | named
            if given.keys() != self.spec.inputs.keys() or len(positional) > len(given):
                raise WeightsmithError(
                    f"check.metric: call the model with its inputs: {listing(self.spec.inputs)}"
                )
            inputs = self.spec.inputs.items()
            tensors = {name: torch.as_tensor(given[name]).to(getattr(torch, s.dtype)) for name, s in inputs}
            try:
                outputs = run(tensors)
            except CheckError as error:
                raise CheckError(f"check.metric can't run the artifact: {error}") from error
            return next(iter(outputs.values())) if bare else NamedOutputs(outputs)

        seed_everything(self.spec.seed)
        function = {key: value for key, value in metric.items() if key != "max_drop"}
        result = instantiate(function, "check.metric", predict)
        try:
            score = float(result)
        except (TypeError, ValueError, RuntimeError):
            score = math.nan
        if not math.isfinite(score):
            raise WeightsmithError(
                f"check.metric: {metric['_target_']} returned {result!r}, not a finite number"
            )
        return score

    def _result(self, inputs: Tensors) -> Any:
        with self.isolated(), user_code("running the model"):
            return self.call(*(tensor.clone() for tensor in inputs.values()))

    def _example_dims(self) -> dict[str, int]:
        sizes = {name: self.spec.dims[name] for name in self.spec.named_dims}
        return {name: size[0] if isinstance(size, tuple) else size for name, size in sizes.items()}

    def _implied_cases(self, example: Case, names: list[str], required: bool) -> list[Case]:
        """A second size for each dimension: double, or else half, since both keep strides dividing it."""
        for sizes in (
            {name: example.dims[name] * 2 for name in names},
            {name: example.dims[name] // 2 or 2 for name in names},
        ):
            case = self._case(example.dims | sizes, 1)
            try:
                self.reference(case)
            except UserCodeError as error:
                failure = error
            else:
                return [case]
        if len(names) > 1:
            return [case for name in names for case in self._implied_cases(example, [name], required)]
        if required:
            raise WeightsmithError(
                f"the source model can't run{case.label}, so a dynamic '{names[0]}' can't be checked. "
                f"List sizes that it accepts (dims: {{{names[0]}: [{example.dims[names[0]]}, ...]}}), "
                f"or make it static.\n{failure}"
            )
        return []

    def _case(self, dims: dict[str, int], draw: int, arrays: Mapping[str, Array] | None = None) -> Case:
        inputs = {}
        for name, spec in self.spec.inputs.items():
            shape = shape_at(spec, dims)
            samples = arrays[name] if arrays and name in arrays else self._data(name)
            if samples is None:
                inputs[name] = random_input(spec, shape, name, self.spec.seed, draw)
            else:
                inputs[name] = fit_samples(samples, spec, shape, name, draw)
        return Case(dims, inputs)

    def _data(self, name: str) -> Array | None:
        data = self.spec.inputs[name].data
        if data is not None and name not in self._loaded:
            self._loaded[name] = self._load(data, name)
        return self._loaded.get(name)

    def _load(self, data: Data, name: str) -> Array:
        # A function may draw its samples at random.
        with seeded(self.spec.seed):
            return load_data(data, name, self._root)


def _takes_keywords(callee: Any, names: list[str]) -> bool:
    try:
        parameters = inspect.signature(
            callee.forward if isinstance(callee, torch.nn.Module) else callee
        ).parameters
    except (TypeError, ValueError):
        return False
    kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    if all(name in parameters and parameters[name].kind in kinds for name in names):
        return True
    # `forward(self, **inputs)` has every name, and no positions.
    return [parameter.kind for parameter in parameters.values()] == [inspect.Parameter.VAR_KEYWORD]
