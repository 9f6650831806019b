"""Running one graph of one model on flat, named tensors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import torch

from weightsmith.errors import WeightsmithError, listing
from weightsmith.models.binding import Binding
from weightsmith.models.cpu_only import on_device
from weightsmith.models.independence import ModelCall, are_independent
from weightsmith.models.input_maker import InputMaker
from weightsmith.models.inputs import Case, Tensors
from weightsmith.models.norms import folding_hint
from weightsmith.models.outputs import name_outputs
from weightsmith.models.placement import on_host
from weightsmith.models.seeding import generator_states, seeded
from weightsmith.models.session import ModelInstance, ModelSession
from weightsmith.models.streaming.passes import in_one_pass, is_in_a_pass
from weightsmith.models.targets import UserCodeError, user_code
from weightsmith.models.torch_interop import from_torch
from weightsmith.progress import Advance
from weightsmith.schema.model import ModelSpec
from weightsmith.tensors.digests import data_digest

T = TypeVar("T")

# From inputs to outputs, both flat, under the recipe's names and in its order.
Runner = Callable[[Tensors], Tensors]


class ModelRunner:
    """One graph of one `ModelInstance`: by default the session's reference. It is itself a `Runner`.

    `with_instance` gives the same graph of another model. `reference`, `record` and `remembered` always
    answer for the session's reference, whichever model the runner has.
    """

    def __init__(self, session: ModelSession, spec: ModelSpec, root: Path) -> None:
        self.session = session
        self.spec = spec
        self.root = root
        self.tensors = spec.tensors
        self.instance = session.reference()
        self.inputs = InputMaker(session, spec, root, self.isolated)
        # The same graph of the reference.
        self.source = self
        # Every call starts from this seed.
        self.seed = spec.seed
        self._binding: Binding | None = None
        # What decides the outputs for given tensors, besides the model.
        places = {name: spec.output(name).at for name in spec.outputs}
        self._identity = data_digest(
            msgspec.json.encode([spec.call, _structure(spec.inputs), places]).decode()
        )

    def with_instance(self, instance: ModelInstance) -> "ModelRunner":
        """The same graph, with the same inputs, of another model."""
        runner = ModelRunner(self.session, self.spec, self.root)
        runner.instance = instance
        runner.inputs = self.inputs
        runner.source = self.source
        return runner

    @property
    def module(self) -> torch.nn.Module:
        return self.instance.module

    @property
    def is_source(self) -> bool:
        """Whether it runs the session's reference."""
        return self.source is self

    def example(self) -> Case:
        """The inputs at the example size."""
        return self.inputs.example

    def __call__(self, inputs: Tensors) -> Tensors:
        return self.run(inputs)

    def run(self, inputs: Tensors) -> Tensors:
        """The model's outputs, by name. The call is `isolated`, and gets copies of the inputs."""
        outputs = name_outputs(self.result(inputs), self.spec.outputs)
        return {name: on_host(tensor.detach()).clone() for name, tensor in outputs.items()}

    @property
    def runs_together(self) -> bool:
        """Whether `together` saves anything: the model is streamed, and its calls don't interfere."""
        # Whatever the kind says of its own code, `prepare` is the user's.
        is_trusted = self.session.kind.shares_passes and not self.spec.prepare
        may_share = is_trusted and self._identity not in self.session.remembered
        return self.instance.placement.is_streamed and may_share

    def together(
        self, inputs: Sequence[Tensors], advance: Advance, run: Runner | None = None
    ) -> Iterator[tuple[int, Tensors]]:
        """Run many inputs in one pass through the weights, and yield the index and the outputs of each.

        It leaves out those that fail, and the rest once calls turn out to share state or to draw random
        numbers. Run those alone. `advance` counts the calls, in fractions. `run` replaces `self.run`.
        """
        self.bind()
        total = sum(parameter.numel() for parameter in self.module.parameters()) or 1
        gauge = self.instance.placement.memory_gauge()
        with self.isolated():
            has_changed, generators = self.instance.watch(), generator_states()

            def interferes() -> bool:
                if has_changed() or generator_states() != generators:
                    self.session.remembered[self._identity] = "runs alone"
                return not self.runs_together

            calls = [partial(run or self.run, each) for each in inputs]
            if len(calls) > 1 and not self._are_independent(calls, inputs):
                return
            results = in_one_pass(calls, gauge.is_exceeded, interferes, lambda size: advance(size / total))
            with closing(results):
                yield from results

    def _are_independent(self, calls: Sequence[ModelCall], inputs: Sequence[Tensors]) -> bool:
        """Try the smallest call with the largest, once for a graph.

        A trial on inputs of one size doesn't count for several sizes, since the shared state may be a shape.
        """
        sizes = [sum(tensor.numel() for tensor in each.values()) for each in inputs]
        remembered = self.session.remembered
        of_several, of_one = (
            f"{self._identity} is independent at {which}" for which in ("sizes", "one size")
        )
        key = of_several if len(set(sizes)) > 1 else of_one
        if key in remembered or of_several in remembered:
            return True
        answer = are_independent([calls[index] for index in sorted(range(len(calls)), key=sizes.__getitem__)])
        if answer:
            remembered[key] = True
        elif answer is False:
            remembered[self._identity] = "runs alone"
        return bool(answer)

    def result(self, inputs: Tensors) -> Any:
        """As `run`, but what the call returns, before outputs are picked from it."""
        tensors = [inputs[name] for name in self.tensors]
        binding = self.bind()
        hint = partial(folding_hint, kinds=self.spec.norm_folds)
        try:
            with self.isolated(), user_code("running the model", hint):
                return self.call(*(tensor.clone() for tensor in tensors))
        except UserCodeError as error:
            passed = binding.describe(self.spec.call or "forward", tensors)
            raise UserCodeError(f"{error}{passed}") from error.__cause__

    def call(self, *inputs: torch.Tensor, module: torch.nn.Module | None = None) -> Any:
        """The bare call, with nothing around it. `module` stands in for the model, as a copy of it may."""
        if module is None:
            module = self.module
        positional, keywords = self.bind().arguments(self.instance.placement.to_device(inputs))
        return self._callee(module)(*positional, **keywords)

    def bind(self) -> Binding:
        """How the flat inputs become the call's arguments.

        It is worked out once. Ask for it before a watched or traced call, which should not see that work.
        """
        if self._binding is None:
            self._binding = Binding(self._callee(self.module), self.spec.inputs)
        return self._binding

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Around `call`: it is seeded, records no gradients, and leaves nothing on the model."""
        device = self.instance.placement.device
        if is_in_a_pass():
            # `together` does the rest, for all its calls.
            with torch.no_grad(), on_device(device):
                yield
            return
        # Attention's fused path has no ONNX operator, and calls none of its submodules.
        was_fused = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with self.instance.restoring(), seeded(self.seed), torch.no_grad(), on_device(device):
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(was_fused)

    @contextmanager
    def reseeded(self, salt: int) -> Iterator[None]:
        """Calls in the block draw other random numbers. Don't ask for a `reference` in it: that is kept."""
        self.seed = (self.spec.seed + salt) % 2**32
        try:
            yield
        finally:
            self.seed = self.spec.seed

    def reference(self, case: Case) -> Tensors:
        """The source model's outputs, computed once for all artifacts."""
        return self.session.reference_outputs[self.record(case)]

    def record(self, case: Case) -> str:
        """Compute the source model's outputs, and return their key in `session.reference_outputs`."""
        key = self.key(case)
        if key not in self.session.reference_outputs:
            runner = self.source
            if self.session.recorded is not runner.instance:
                runner = runner.with_instance(self.session.recorded)
            self.session.reference_outputs[key] = runner.run(case.inputs)
        return key

    def key(self, case: Case) -> str:
        """A digest of this graph's call with these inputs."""
        return data_digest([self._identity, [from_torch(tensor) for tensor in case.inputs.values()]])

    def remembered(self, question: Any, answer: Callable[["ModelRunner"], T]) -> T:
        """Something about the source model, worked out once for all artifacts.

        `question` is plain data that identifies it. `answer` gets the runner of the source model.
        """
        key = data_digest([self._identity, question])
        if key not in self.session.remembered:
            self.session.remembered[key] = answer(self.source)
        known: T = self.session.remembered[key]
        return known

    def parameter_dtypes(self) -> set[torch.dtype]:
        """The dtypes of the source model's parameters."""
        return self.remembered("dtypes", lambda source: {each.dtype for each in source.module.parameters()})

    def _callee(self, module: torch.nn.Module) -> Any:
        """What `call` names: one of the kind's functions, or a method or submodule. By default, the model."""
        if not self.spec.call:
            return module
        if of_kind := self.session.kind.callee(module, self.spec.call):
            return of_kind
        try:
            return attrgetter(self.spec.call)(module)
        except AttributeError:
            children = listing((name for name, _ in module.named_children()), 12)
            raise WeightsmithError(
                f"call: the model has no method or submodule '{self.spec.call}'. "
                f"Its submodules are: {children}"
            ) from None


def _structure(inputs: Mapping[str, Any]) -> Any:
    """The inputs' names, nesting and constants, without the keys that only say which tensors are tried."""
    return {
        name: [repr(spec.value), spec.tuple_ is None, spec.dict_ is None, _structure(spec.children)]
        for name, spec in inputs.items()
    }
