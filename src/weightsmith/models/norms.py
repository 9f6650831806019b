"""`source.fold` for a model that still has torch's weight norm or spectral norm.

The reference keeps its norms, and gets the tensors as they were before folding. A model with folded weights
ends up without them. Until `prepare` has run, which may remove them itself, they stay on and do nothing.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from weightsmith.errors import CheckError
from weightsmith.models.loading import without_wrappers
from weightsmith.models.torch_internals import ParametrizedSpectralNorm, ParametrizedWeightNorm, pre_hooks
from weightsmith.models.torch_interop import from_torch
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.weights import Weights

# By a folded weight's name, the tensors that it was made of: the large one first, then `g`, or `u` and `v`.
Parts = Mapping[str, Sequence[Tensor]]

# The ends of the names that a norm has in a weight's place.
_PART_NAMES = ("_g", "_v", "_orig", "_u", "parametrizations")
_WITHOUT_FOLDING = "Leave out source.fold, or change the code to use the plain weight."


@dataclass(frozen=True)
class Norm:
    """The norm on one parameter of one module, which may have several names."""

    kind: str
    module: torch.nn.Module
    leaf: str
    # The hook or the parametrization.
    function: Any
    # What the module holds in the parameter's place, in the order of `Parts`.
    parts: tuple[str, ...]

    @property
    def is_hook(self) -> bool:
        return not isinstance(self.function, torch.nn.Module)

    @property
    def is_switched_off(self) -> bool:
        return not vars(self.function).keys().isdisjoint(("compute_weight", "forward"))

    def tensor(self, part: str) -> torch.Tensor:
        owner, _, name = part.rpartition(".")
        tensor: torch.Tensor = getattr(self.module.get_submodule(owner), name)
        return tensor

    def switch_off(self) -> None:
        """From now on the large tensor is the weight, bit for bit."""
        if self.kind == "weight_norm":
            # For code that works the weight out by itself.
            large, lengths = map(self.tensor, self.parts)
            lengths.data = torch.norm_except_dim(large.data, 2, self.function.dim)
        if self.is_hook:
            self.function.compute_weight = partial(_copy_of_attribute, self.parts[0])
            with torch.no_grad():
                self.function(self.module, ())
        else:
            self.function.forward = _copy_of_last

    def remove(self) -> None:
        """Leave the plain parameter, as torch computes it."""
        if self.is_hook:
            remove: Callable[..., object] = getattr(torch.nn.utils, f"remove_{self.kind}")
            remove(self.module, self.leaf)
            return
        # Copies of a module share the class that holds its parametrized properties, and torch edits that.
        shared = type(self.module)
        self.module.__class__ = type(shared.__name__, shared.__bases__, dict(vars(shared)))
        # Without gradients, the result would be a buffer.
        with torch.enable_grad():
            parametrize.remove_parametrizations(self.module, self.leaf)


def norms_of(model: torch.nn.Module, kinds: Collection[str]) -> Iterator[Norm]:
    """The model's norms of these kinds."""
    for module in list(model.modules()):
        yield from (norm for norm in list(_own_norms(module)) if norm.kind in kinds)


def under_norms(
    model: torch.nn.Module, weights: Weights, kinds: Collection[str], unfolded: Parts
) -> tuple[Weights, set[str]]:
    """The weights with each folded one under the names that the model has for it, if it has a norm there.

    Those in `unfolded` are replaced by their parts. Also returns the names of the others, for `switch_off`.
    """
    stored_names = {without_wrappers(name): name for name in weights}
    replacements: dict[str, dict[str, Tensor]] = {}
    still_folded = set()
    for name, norm in _named_norms(model, kinds):
        stored = stored_names.get(name)
        if stored is None:
            continue
        tensors = unfolded.get(stored, ())
        if len(tensors) != len(norm.parts):
            still_folded.add(name)
            tensors = [weights[stored], *(_ones_like(norm.tensor(part)) for part in norm.parts[1:])]
        prefix = stored.removesuffix(norm.leaf)
        replacements[stored] = {prefix + part: each for part, each in zip(norm.parts, tensors, strict=True)}
    if not replacements:
        return weights, set()
    renamed: dict[str, Tensor] = {}
    for name, tensor in weights.items():
        renamed |= replacements.get(name, {name: tensor})
    return Weights(renamed, weights.metadata, weights.extras), still_folded


def switch_off(model: torch.nn.Module, kinds: Collection[str], names: Collection[str]) -> None:
    """After loading what `under_norms` gave: have the model use the weights of these names as they are."""
    for name, norm in _named_norms(model, kinds):
        if name in names:
            norm.switch_off()


def refuse_changed_norms(model: torch.nn.Module, kinds: Collection[str]) -> None:
    """After `prepare`: a change to the lengths in a weight norm that is switched off would be lost."""
    for name, norm in _named_norms(model, kinds):
        if norm.kind != "weight_norm" or not norm.is_switched_off:
            continue
        large, lengths = (norm.tensor(part).data for part in norm.parts)
        expected = torch.norm_except_dim(large, 2, norm.function.dim).to(lengths.dtype)
        rounding = max(1e-5, 4 * torch.finfo(lengths.dtype).eps)
        if not torch.allclose(lengths, expected, rtol=rounding, equal_nan=True):
            raise CheckError(
                f"`prepare` changes {' or '.join(norm.parts)}, which source.fold has already folded into "
                f"'{name}'. {_WITHOUT_FOLDING}"
            )


def folding_hint(error: Exception, kinds: Collection[str]) -> str:
    """What to add to an error's message, if the code has looked for a tensor of a folded norm."""
    if not kinds or not isinstance(error, AttributeError):
        return ""
    # torch's error has the attribute's name only in its text.
    if not str(error).rstrip("'").endswith(_PART_NAMES):
        return ""
    return f". source.fold removes a norm's own tensors. {_WITHOUT_FOLDING}"


def remove_switched_off(model: torch.nn.Module, kinds: Collection[str]) -> None:
    """Make it the plain model that folded weights are for."""
    for norm in norms_of(model, kinds):
        if norm.is_switched_off:
            norm.remove()


def _named_norms(model: torch.nn.Module, kinds: Collection[str]) -> Iterator[tuple[str, Norm]]:
    """Each norm under each name of its parameter, without wrappers."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for norm in _own_norms(module):
            if norm.kind in kinds:
                yield without_wrappers(f"{prefix}.{norm.leaf}".lstrip(".")), norm


def _own_norms(module: torch.nn.Module) -> Iterator[Norm]:
    for hook in pre_hooks(module):
        if isinstance(hook, WeightNorm):
            yield Norm("weight_norm", module, hook.name, hook, (f"{hook.name}_v", f"{hook.name}_g"))
        elif isinstance(hook, SpectralNorm):
            parts = tuple(f"{hook.name}_{suffix}" for suffix in ("orig", "u", "v"))
            yield Norm("spectral_norm", module, hook.name, hook, parts)
    if not parametrize.is_parametrized(module):
        return
    for leaf, chain in module.get_submodule("parametrizations").named_children():
        function, *others = chain.children()
        if others:
            continue
        if isinstance(function, ParametrizedWeightNorm):
            kind, names = "weight_norm", ["original1", "original0"]
        elif isinstance(function, ParametrizedSpectralNorm):
            # On a vector it keeps no u and v.
            kind, names = "spectral_norm", ["original", *(f"0.{each}" for each in function.state_dict())]
        else:
            continue
        yield Norm(kind, module, leaf, function, tuple(f"parametrizations.{leaf}.{name}" for name in names))


def _ones_like(tensor: torch.Tensor) -> Tensor:
    return from_torch(torch.ones(tensor.shape))


def _copy_of_attribute(name: str, module: torch.nn.Module, do_power_iteration: bool = False) -> torch.Tensor:
    # A copy, since the hook would register a parameter that it sets on the module.
    tensor: torch.Tensor = getattr(module, name).clone()
    return tensor


def _copy_of_last(*tensors: torch.Tensor) -> torch.Tensor:
    return tensors[-1].clone()
