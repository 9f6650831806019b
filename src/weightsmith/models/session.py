"""The model of one recipe. It serves all its artifacts, and is made anew for any other weights."""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from weightsmith.errors import CheckError, listing
from weightsmith.memory import give_back, job_memory
from weightsmith.models.construction import construct
from weightsmith.models.kinds.base import ModelKind, Opened
from weightsmith.models.loading import load_leniently, load_strictly, not_allowed, refuse_misfits
from weightsmith.models.merge_signature import Signature
from weightsmith.models.saved_state import SavedState, same_values
from weightsmith.models.seeding import seeded
from weightsmith.models.targets import user_code
from weightsmith.models.tensor_store import TensorStore
from weightsmith.models.torch_interop import from_state_dict, to_torch
from weightsmith.models.wrappers import bare
from weightsmith.schema.model import ModelSpec
from weightsmith.tensors.weights import Weights

# A larger source model is let go while another is in memory, and loaded again when it is needed.
_KEPT_BESIDE_ANOTHER = 100_000_000
# What a job takes besides weights: the libraries, and the activations of usual inputs.
_OVERHEAD = 700_000_000


class _Loaded:
    """A model as its consumer has it: loaded first, and then put in eval mode."""

    def __init__(self, module: torch.nn.Module) -> None:
        with user_code("model.eval()"):
            module.cpu()
            module.eval()
        self.module = module
        self.state = SavedState(module)
        self.versions = self.current_versions()

    def current_versions(self) -> list[tuple[int, int]]:
        return [(id(parameter), parameter._version) for parameter in self.module.parameters()]


class ModelSession:
    def __init__(self, spec: ModelSpec, source: Weights | None, kind: ModelKind[Any] | None = None) -> None:
        """Make the model, and load `source` into it. Without one it keeps its constructor's weights."""
        # Sums change in their last bits with the number of threads, so the recipe fixes it.
        torch.set_num_threads(spec.threads)
        self.spec = spec
        self.kind = kind or ModelKind(spec)
        # The spec has the arguments from the checkpoint by now.
        self.kind.spec = spec
        self.kind.require_libraries()
        self._signature: Signature | None = None
        self._source = source
        self._held: _Loaded | None = None
        self._is_lent = False
        self._own_weights: Weights | None = None
        self._made: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        # The weights that the constructor says it made up, if no checkpoint replaces them.
        self.new_weights = ""
        self.references = TensorStore()
        # What else is known about the source model, by a digest of what was asked.
        self.remembered: dict[str, Any] = {}
        self._loaded: _Loaded | None = self._load_source()

    @property
    def module(self) -> torch.nn.Module:
        return self._current().module

    def restoring(self) -> AbstractContextManager[None]:
        """Undo at the end of a block what calls have left on the model."""
        return self._current().state.restoring()

    def signature(self) -> Signature:
        """How the kind says that the model is called."""
        if self._signature is None:
            with self.as_source(), self.restoring(), seeded(self.spec.seed), torch.no_grad():
                self._signature = self.kind.signature(self.module)
        return self._signature

    def weights(self) -> Weights:
        """The constructor's weights, for `source: model`."""
        with self.as_source():
            return _copied(self.module) if self._own_weights is None else self._own_weights

    def is_pristine(self) -> bool:
        """Whether running the model has left it as it was loaded, so that another job can use it."""
        return self._loaded is None or self._loaded.versions == self._loaded.current_versions()

    @property
    def is_large(self) -> bool:
        """Whether `release` frees the source model."""
        return self._source is not None and self._source.nbytes > _KEPT_BESIDE_ANOTHER

    def has_room_for(self, nbytes: int) -> bool:
        """Whether this much fits beside the model, within what a job is expected to take."""
        if self._source is None:
            return True
        parameters = sum(tensor.size for tensor in self._source.names_by_tensor())
        return 4 * parameters + nbytes + _OVERHEAD <= job_memory(parameters)

    def release(self) -> None:
        """Free a large source model before something else of its size is loaded."""
        if self.is_large:
            # A module that others still hold would stay, and then be loaded a second time.
            give_back() if self._is_lent else self.unload()

    @contextmanager
    def lending(self) -> Iterator[None]:
        """For a block that holds on to the module."""
        outer, self._is_lent = self._is_lent, self._is_lent or self._held is None
        try:
            yield
        finally:
            self._is_lent = outer

    def unload(self) -> None:
        """Free the source model. It is loaded again when it is needed."""
        self._loaded = None
        give_back()

    def holding(self, weights: Weights) -> AbstractContextManager[None]:
        """A new model with these weights stands in for the source model, of which nothing lingers in it."""
        return self.holding_opened(lambda: self._open(weights))

    @contextmanager
    def holding_opened(self, open_: Callable[[], Opened]) -> Iterator[None]:
        """As `holding`, for a model that comes with its weights."""
        self.release()
        with seeded(self.spec.seed):
            opened = open_()
        self._spoil(opened.module, not_allowed(opened.missing, self.spec.load.allow_missing))
        with self._switched(_Loaded(opened.module)):
            yield

    def _open(self, weights: Weights) -> Opened:
        if (opened := self._load_by_kind(weights)) is None:
            module, _ = self._construct()
            # Through the model's own loading, so that its hooks see the names that they expect.
            opened = Opened(module, *load_leniently(module, weights))
        known = opened.module.state_dict(keep_vars=True) if self._source is None else self._source
        if strangers := [name for name in opened.unexpected if name in weights and name not in known]:
            raise CheckError(
                f"it holds tensors that neither the source nor the model has: {listing(strangers)}"
            )
        return opened

    def _load_by_kind(self, weights: Weights) -> Opened | None:
        with seeded(self.spec.seed):
            return self.kind.load(weights) if self.kind.makes_model else None

    def as_source(self) -> AbstractContextManager[None]:
        """Run the source model, also inside `holding`."""
        return self._switched(None)

    @contextmanager
    def _switched(self, held: _Loaded | None) -> Iterator[None]:
        outer, self._held = self._held, held
        try:
            yield
        finally:
            self._held = outer

    def _current(self) -> _Loaded:
        if self._held is None and self._loaded is None:
            self._loaded = self._load_source()
        current = self._held or self._loaded
        assert current is not None
        return current

    def _construct(self) -> tuple[torch.nn.Module, str]:
        module, new_weights = construct(self.kind)
        # A factory may hand out the same module, or the same backbone, every time.
        if any(id(parameter) in self._made for parameter in module.parameters()):
            with user_code("copying the model"):
                module = copy.deepcopy(module)
        self._made.update((id(parameter), parameter) for parameter in module.parameters())
        return module, new_weights

    def _load_source(self) -> _Loaded:
        if self._source is not None and (opened := self._load_by_kind(self._source)):
            refuse_misfits(opened.missing, opened.unexpected, self.spec.load)
            return _Loaded(opened.module)
        module, new_weights = self._construct()
        if self._source is not None:
            load_strictly(module, self._source, self.spec.load)
            return _Loaded(module)
        self.new_weights = new_weights
        # Its own `eval()` may merge weights, and a consumer's would then merge them again.
        if any(type(each).train is not torch.nn.Module.train for each in module.modules()):
            self._own_weights = _copied(module)
        return _Loaded(module)

    def _spoil(self, module: torch.nn.Module, names: list[str]) -> None:
        """Make sure that the outputs change if they need one of these tensors."""
        state = module.state_dict(keep_vars=True)
        spoiled = {id(state[n]): n for n in names if isinstance(state.get(n), torch.Tensor)}
        source = {bare(name): tensor for name, tensor in (self._source or {}).items()}
        for name in spoiled.values():
            if torch.nn.parameter.is_lazy(state[name]):
                continue
            tensor, trained = state[name].data, source.get(bare(name))
            if tensor.is_floating_point() or tensor.is_complex():
                state[name].data = torch.full_like(tensor, torch.nan)
            elif trained is None or same_values(tensor, to_torch(trained)):
                # Change it by only one, since it may be a size or a count of steps.
                state[name].data = ~tensor if tensor.dtype == torch.bool else tensor + 1


def _copied(module: torch.nn.Module) -> Weights:
    # A forward pass may write to buffers while these are still being read.
    return from_state_dict(copy.deepcopy(module.state_dict()))
