"""Models as values, and the session that makes them for one recipe.

A `ModelInstance` is the recipe's model with one set of weights. The session gives the reference, which is
the model as its owner runs it, and makes others with an artifact's weights. It has no current model:
whoever runs one holds the instance.
"""

import copy
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from msgspec.structs import replace

from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.memory import job_memory, release_memory
from weightsmith.models.construction import construct
from weightsmith.models.cpu_only import cpu_only, on_device
from weightsmith.models.kinds.base import CannotOpenError, ModelKind, Opened
from weightsmith.models.loading import (
    load_leniently,
    load_strictly,
    refuse_incompatible_keys,
    without_allowed,
    without_plain_entries,
    without_wrappers,
)
from weightsmith.models.merge_signature import Signature
from weightsmith.models.norms import Parts, refuse_changed_norms, remove_switched_off, switch_off, under_norms
from weightsmith.models.placement import Placement, torch_threads
from weightsmith.models.prepare import prepare
from weightsmith.models.saved_state import SavedState, same_values
from weightsmith.models.seeding import generator_states, seeded
from weightsmith.models.targets import user_code
from weightsmith.models.tensor_store import TensorStore
from weightsmith.models.torch_internals import change_count
from weightsmith.models.torch_interop import from_state_dict, to_torch
from weightsmith.schema.model import ModelSpec
from weightsmith.schema.source import Source
from weightsmith.tensors.weights import Weights

if TYPE_CHECKING:
    from weightsmith.transforms.lora.merge import Merge

# A reference with more bytes than this is freed while another model is in memory.
_KEPT_BESIDE_ANOTHER = 100_000_000
# What a job takes besides weights: the libraries, and the activations of usual inputs.
_OVERHEAD = 700_000_000

_Load = Callable[[], torch.nn.Module]


class _InMemory:
    """A loaded module, and the state that it had then."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.state = SavedState(module)
        self._versions = self._current_versions()

    def is_unchanged(self) -> bool:
        return self._versions == self._current_versions()

    def _current_versions(self) -> list[tuple[int, int]]:
        return [(id(parameter), change_count(parameter)) for parameter in self.module.parameters()]


class ModelInstance:
    """A model with one set of weights. It stays the same model, also when it is freed and loaded again.

    `load` makes the module, and so decides where its weights come from and what it computes in. If that
    includes `prepare`, `load_unprepared` does the rest. As a context manager, an instance lets go of the
    module at the end of the block.
    """

    def __init__(self, load: _Load, placement: Placement, load_unprepared: _Load | None = None) -> None:
        self.placement = placement
        self._load = load
        self._load_unprepared = load_unprepared
        self._pins = 0
        self._in_memory: _InMemory | None = _InMemory(load())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._in_memory = None

    @property
    def module(self) -> torch.nn.Module:
        return self._loaded().module

    def unprepared(self) -> torch.nn.Module:
        """The module without the recipe's `prepare`, which has the tensors that it was loaded with."""
        if self._load_unprepared is None:
            return self.module
        return self._load_unprepared()

    def restoring(self) -> AbstractContextManager[None]:
        """Undo, at the end of a block, what calls have stored on the module."""
        return self._loaded().state.restoring()

    def watch(self) -> Callable[[], bool]:
        """Return a function that says whether calls have stored anything on the module since."""
        return self._loaded().state.watch()

    def is_pristine(self) -> bool:
        """Whether its parameters are still as they were loaded."""
        return self._in_memory is None or self._in_memory.is_unchanged()

    def unload(self) -> None:
        """Free the module, unless it is pinned. It is loaded again when it is needed."""
        if not self._pins:
            self._in_memory = None
        release_memory()

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Keep the module loaded for a block that holds on to it: unloading would only make a second copy."""
        self._pins += 1
        try:
            yield
        finally:
            self._pins -= 1

    def _loaded(self) -> _InMemory:
        if self._in_memory is None:
            self._in_memory = _InMemory(self._load())
        return self._in_memory


class ModelSession:
    """Makes the models of one recipe, and keeps what is known about its reference for all its artifacts."""

    def __init__(
        self,
        spec: ModelSpec,
        source: Weights | None,
        kind: ModelKind[Any] | None = None,
        placement: Placement | None = None,
        norm_parts: Parts | None = None,
    ) -> None:
        """Make the reference, with the weights in `source`. Without them it keeps its constructor's.

        Where it has a norm that `source.fold` has folded, it gets `norm_parts` in that weight's place.
        """
        # Sums change in their last bits with the number of threads, so the recipe fixes it.
        torch.set_num_threads(spec.threads)
        # The size of the source's weights, or 0 without any.
        self.parameters = source.parameters if source else 0
        self.machine = (placement or Placement()).on_this_machine(self.parameters)
        # Where the models that it makes are.
        self.placement = self.machine.of_reference()
        # Where a runtime may run a file now.
        self.device = "cpu"
        self.spec = spec = replace(spec, seed=self.placement.seed_for(spec.seed))
        self.kind = kind or ModelKind(spec)
        # Unlike the kind's own, this spec has the arguments that come from the checkpoint.
        self.kind.spec = spec
        with cpu_only():
            self.kind.require_libraries()
        # The weights that the constructor reports as newly initialised, if no checkpoint replaces them.
        self.new_weights = ""
        # False if making the reference is known to have drawn no random number.
        self.may_draw = True
        # Whether `prepare` has drawn any.
        self.prepare_draws = False
        # Whether the reference has norms that are folded in the source's weights.
        self.is_unfolded = False
        # Why the kind's library couldn't make the reference from the checkpoint's own files, if it tried.
        self.why_not_opened = ""
        # The reference's outputs, by a digest of the call and its inputs.
        self.reference_outputs = TensorStore()
        # What else has been worked out about the reference, by a digest of the question.
        self.remembered: ChainMap[str, Any] = ChainMap()
        # What the checks have added to those two.
        self._of_checks: tuple[dict[str, Any], dict[str, Any]] = ({}, {})
        self._source = source
        self._norm_parts = norm_parts or {}
        self._signature: Signature | None = None
        self._weights_before_eval: Weights | None = None
        self._parameters_seen: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._reference = self._instance(self._load_reference)
        # The model whose outputs are recorded as the reference's.
        self.recorded = self._reference

    def reference(self) -> ModelInstance:
        """The model as its owner runs it, with the source's weights."""
        return self._reference

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Around the checks: models and runtimes run on all of the job's cores, and on its device.

        The last bits of a result depend on both. So what is worked out in the block stays hidden from the
        code that writes artifacts, which may choose and calibrate by the reference's outputs.
        """
        threads = max(self.machine.threads, self.spec.threads)
        if threads == self.spec.threads and self.machine.device == "cpu":
            yield
            return
        layers = list(zip((self.reference_outputs.index, self.remembered), self._of_checks, strict=True))
        for known, layer in layers:
            known.maps.insert(0, layer)
        self.device = self.machine.device
        try:
            with torch_threads(threads):
                yield
        finally:
            self.device = "cpu"
            for known, _ in layers:
                del known.maps[0]

    @contextmanager
    def recording_on_device(self) -> Iterator[None]:
        """In a check: if the reference is on the CPU for tracing, a copy on the device gives its outputs."""
        if self.device == self.placement.device or self.device == "cpu":
            yield
            return
        with self._on_device() as self.recorded:
            try:
                yield
            finally:
                self.recorded = self._reference

    def _on_device(self) -> ModelInstance:
        """A new model with the source's weights, on the job's device."""
        other = copy.copy(self)
        other.placement = self.machine
        return other._instance(other._load_reference)

    @property
    def threads(self) -> int:
        """How many threads a model or a runtime should take now."""
        return torch.get_num_threads()

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Around code that makes a model or changes its weights: on the CPU, or on disk if it is streamed."""
        with cpu_only(), self.placement.loading(self.spec.seed):
            yield

    def as_loaded(self) -> torch.nn.Module:
        """A module that has the source's tensors, under their names. It may be the reference's own."""
        if self.is_unfolded and self._source is not None:
            return self.with_weights(self._source, prepared=False).module
        return self._reference.unprepared()

    @property
    def fold_precisions(self) -> set[str]:
        """The 16-bit types that folding has rounded weights to, which the reference has not."""
        if not self.is_unfolded:
            return set()
        return {parts[0].dtype.name for parts in self._norm_parts.values()} & {"float16", "bfloat16"}

    def with_weights(self, weights: Weights, prepared: bool = True) -> ModelInstance:
        """A new model with these weights. It shares nothing with the reference."""
        return self.with_loader(lambda: self._open(weights), prepared)

    def with_loader(self, load: Callable[[], Opened], prepared: bool = True) -> ModelInstance:
        """A new model from a function that loads it with its weights, such as a library's own loader."""

        def load_module() -> torch.nn.Module:
            self.make_room()
            with seeded(self.spec.seed):
                opened = load()
            self._poison_missing(opened.module, without_allowed(opened.missing, self.spec.load.allow_missing))
            return opened.module

        return self._instance(load_module, prepared)

    def remade(self, spec: ModelSpec) -> ModelInstance:
        """A new model with the source's weights, but with this spec's seed and arguments."""
        other = copy.copy(self)
        other.kind = copy.copy(self.kind)
        other.spec = other.kind.spec = spec
        return other._instance(other._load_reference)

    def changed(self, change: Callable[[torch.nn.Module], None]) -> ModelInstance:
        """A new model like the reference, which gets this change right after its weights."""
        other = copy.copy(self)

        def load() -> torch.nn.Module:
            module = other._load_reference()
            change(module)
            return module

        return other._instance(load)

    def base_model(self, merge: "Merge") -> torch.nn.Module:
        """A new model with the weights from before the adapters. Those that they resize are left as made."""
        self.make_room()
        with seeded(self.spec.seed):
            opened = self.kind.open_base(merge) if self.kind.makes_model else None
        if opened:
            return opened.module
        module, _ = self._construct()
        shapes = {name: each.shape for name, each in merge.weights.items()}
        fitting = {name: each for name, each in merge.base.items() if each.shape == shapes.get(name)}
        load_leniently(module, merge.base.with_tensors(fitting))
        return module

    def signature(self) -> Signature:
        """How the kind says that the model is called. Raises NoSignatureError if it can't tell."""
        if self._signature is None:
            # Nothing is exported from a streamed model, so its number of threads is free.
            threads = self.placement.threads if self.placement.is_streamed else self.threads
            with (
                self._reference.restoring(),
                seeded(self.spec.seed),
                torch.no_grad(),
                torch_threads(threads),
                on_device(self.placement.device),
                self.placement.for_any_inputs(),
            ):
                self._signature = self.kind.signature(self._reference.module)
        return self._signature

    def weights(self) -> Weights:
        """The constructor's weights, for `source: model`."""
        if self._weights_before_eval is not None:
            return self._weights_before_eval
        return _copy_weights(self._reference.module)

    def is_pristine(self) -> bool:
        """Whether running the reference has left it as it was loaded, so that another job can use it."""
        return self._reference.is_pristine()

    @property
    def is_large(self) -> bool:
        """Whether `make_room` frees the reference."""
        if self._source is None or self.placement.is_streamed:
            return False
        return self._source.nbytes > _KEPT_BESIDE_ANOTHER

    def has_room_for(self, nbytes: int) -> bool:
        """Whether this much fits beside the reference, within what a job is expected to take."""
        if self._source is None:
            return True
        return 4 * self.parameters + nbytes + _OVERHEAD <= job_memory(self.parameters)

    def make_room(self) -> None:
        """Free a large reference before something else of its size is loaded."""
        if self.is_large:
            self._reference.unload()

    def _instance(self, load: _Load, prepared: bool = True) -> ModelInstance:
        """The model as its consumer has it: loaded first, then put in eval mode, and then prepared."""

        def load_and_place(prepares: bool) -> torch.nn.Module:
            # A model that the checks load again may be exported later.
            with torch_threads(self.spec.threads), self.loading():
                module = load()
                with user_code("model.eval()"):
                    module.eval()
                if prepares:
                    module = self._prepare(module)
                if self.spec.norm_folds:
                    remove_switched_off(module, self.spec.norm_folds)
            with user_code(f"moving the model to {self.placement.device}"):
                self.placement.place(module)
            return module

        unprepared = partial(load_and_place, prepares=False)
        if prepared and self.spec.prepare:
            return ModelInstance(partial(load_and_place, prepares=True), self.placement, unprepared)
        return ModelInstance(unprepared, self.placement)

    def _prepare(self, module: torch.nn.Module) -> torch.nn.Module:
        kind_class = type(module)
        with seeded(self.spec.seed):
            before = generator_states()
            module = prepare(module, self.spec.prepare)
            self.prepare_draws |= generator_states() != before
        if self.spec.norm_folds:
            refuse_changed_norms(module, self.spec.norm_folds)
        if self.spec.kind and not self.kind.needs_model and not isinstance(module, kind_class):
            raise WeightsmithError(
                f"prepare: it gives a {type(module).__name__}, and kind {self.spec.kind_name} can run only "
                f"its own {kind_class.__name__}. Change the model in place, or leave out `kind` and write "
                "`model: {_target_: ...}` and `inputs`."
            )
        return module

    def _load_reference(self) -> torch.nn.Module:
        if self._source is None:
            module, self.new_weights = self._construct()
            # A model's own `eval()` may merge weights, and a consumer's would then merge them again.
            has_own_eval = any(type(each).train is not torch.nn.Module.train for each in module.modules())
            if has_own_eval or self.spec.prepare:
                self._weights_before_eval = _copy_weights(module)
            return module
        if opened := self._open_by_library() or self._load_by_kind(self._source, self._norm_parts):
            unexpected = without_plain_entries(opened.unexpected, self._source)
            refuse_incompatible_keys(opened.missing, unexpected, self.spec.load)
            return opened.module
        module, _ = self._construct()
        with self._fitted(module, self._source, self._norm_parts) as weights:
            load_strictly(module, weights, self.spec.load)
        return module

    def _open(self, weights: Weights) -> Opened:
        opened = self._load_by_kind(weights, {})
        if opened is None:
            module, _ = self._construct()
            # Through the model's own loading, so that its hooks see the names that they expect.
            with self._fitted(module, weights, {}) as fitted:
                opened = Opened(module, *load_leniently(module, fitted))
        known = opened.module.state_dict(keep_vars=True) if self._source is None else self._source
        if unknown := [name for name in opened.unexpected if name in weights and name not in known]:
            raise CheckError(
                f"it holds tensors that neither the source nor the model has: {listing(unknown)}"
            )
        return opened

    def _open_by_library(self) -> Opened | None:
        """The source model from the checkpoint's own files, if the recipe takes them as they are."""
        source = self.spec.source
        if not self.spec.kind or not isinstance(source, Source) or source.mask or source.lora or source.fold:
            return None
        if not self.kind.source.open().is_plain:
            return None
        try:
            return self._by_kind(self.kind.open_source)
        except CannotOpenError as error:
            self.why_not_opened = str(error)
            return None

    def _load_by_kind(self, weights: Weights, unfolded: Parts) -> Opened | None:
        """The model with these weights, if the kind's library loads them itself."""
        opened = self._by_kind(lambda: self.kind.load(weights))
        if opened is None or not self.spec.norm_folds:
            return opened
        # Only now is it known where the model has norms.
        fitted, folded = self._under_norms(opened.module, weights, unfolded)
        if fitted is not weights and (opened := self._by_kind(lambda: self.kind.load(fitted))):
            switch_off(opened.module, self.spec.norm_folds, folded)
        return opened

    @contextmanager
    def _fitted(self, module: torch.nn.Module, weights: Weights, unfolded: Parts) -> Iterator[Weights]:
        """The weights to load in the block, into a module that may have norms that are folded in them."""
        fitted, folded = self._under_norms(module, weights, unfolded)
        yield fitted
        if folded:
            switch_off(module, self.spec.norm_folds, folded)

    def _under_norms(
        self, module: torch.nn.Module, weights: Weights, unfolded: Parts
    ) -> tuple[Weights, set[str]]:
        if not self.spec.norm_folds:
            return weights, set()
        fitted, folded = under_norms(module, weights, self.spec.norm_folds, unfolded)
        self.is_unfolded |= bool(unfolded) and fitted is not weights
        return fitted, folded

    def _by_kind(self, load: Callable[[], Opened | None]) -> Opened | None:
        if not self.kind.makes_model:
            return None
        with seeded(self.spec.seed):
            before = generator_states()
            opened = load()
            self.may_draw = opened is None or generator_states() != before
        return opened

    def _construct(self) -> tuple[torch.nn.Module, str]:
        """A new module, and the weights that its constructor reports as newly initialised."""
        module, new_weights = construct(self.kind)
        # A factory may hand out the same module, or the same backbone, every time.
        if any(id(parameter) in self._parameters_seen for parameter in module.parameters()):
            with user_code("copying the model"):
                module = copy.deepcopy(module)
        self._parameters_seen.update((id(parameter), parameter) for parameter in module.parameters())
        return module, new_weights

    def _poison_missing(self, module: torch.nn.Module, names: list[str]) -> None:
        """Set missing float tensors to NaN, and change the others, so that using one fails the check."""
        state = module.state_dict(keep_vars=True)
        # Tied names share one tensor, which must be changed only once.
        missing = {id(state[name]): name for name in names if isinstance(state.get(name), torch.Tensor)}
        source = {without_wrappers(name): tensor for name, tensor in (self._source or {}).items()}
        for name in missing.values():
            if torch.nn.parameter.is_lazy(state[name]):
                continue
            tensor, trained = state[name].data, source.get(without_wrappers(name))
            if tensor.is_floating_point() or tensor.is_complex():
                state[name].data = torch.full_like(tensor, torch.nan)
            elif trained is None or same_values(tensor, to_torch(trained)):
                # Change it by only one, since it may be a size or a count of steps.
                state[name].data = ~tensor if tensor.dtype == torch.bool else tensor + 1


def _copy_weights(module: torch.nn.Module) -> Weights:
    # A copy, since a forward pass may write to buffers while these are still being read.
    return from_state_dict(copy.deepcopy(module.state_dict()))
