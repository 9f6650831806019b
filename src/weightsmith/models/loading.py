"""Loading weights strictly, and saying how they would fit when they don't."""

from collections.abc import Iterable

import torch

from weightsmith.errors import WeightsmithError, listing
from weightsmith.models.custom_loading import has_own_loader, load_watched
from weightsmith.models.load_hints import WRONG_ENTRY, remedies
from weightsmith.models.targets import user_code
from weightsmith.models.torch_interop import to_state_dict
from weightsmith.models.wrappers import bare, model_names
from weightsmith.schema.model import Load
from weightsmith.tensors.digests import tensor_digest
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.select import matching
from weightsmith.units import counted


def load_strictly(module: torch.nn.Module, weights: Weights, allowed: Load) -> None:
    missing, unexpected = load_leniently(module, weights)
    missing = not_allowed(missing, allowed.allow_missing)
    unexpected = not_allowed(unexpected, allowed.allow_unexpected)
    if not missing and not unexpected:
        _refuse_broken_ties(module, _fitted(module, weights)[0])
        return
    lines = ["the weights don't fit the model."]
    if missing:
        lines.append(f"missing from the checkpoint ({counted(len(missing), 'tensor')}): {listing(missing)}")
    if unexpected:
        lines.append(f"unexpected by the model ({counted(len(unexpected), 'tensor')}): {listing(unexpected)}")
    lines += _other_shapes(module, _fitted(module, weights)[0], missing)[:3]
    given, own = (dict.fromkeys(map(bare, names)) for names in (weights, module.state_dict(keep_vars=True)))
    lines += remedies([*map(bare, missing)], [*map(bare, unexpected)], given, own)
    raise WeightsmithError("\n  ".join(lines))


def refuse_misfits(missing: list[str], unexpected: list[str], allowed: Load) -> None:
    """For a model that its own library has loaded, and that has made up what it missed."""
    lines = []
    if missing := not_allowed(missing, allowed.allow_missing):
        lines.append(f"missing from the checkpoint ({counted(len(missing), 'tensor')}): {listing(missing)}")
        lines.append("They would be random. Use a checkpoint that was trained for this task and class.")
    if unexpected := not_allowed(unexpected, allowed.allow_unexpected):
        lines.append(f"unexpected by the model ({counted(len(unexpected), 'tensor')}): {listing(unexpected)}")
        lines.append("If the model needs none of them, list them under load.allow_unexpected.")
    if lines:
        raise WeightsmithError("\n  ".join(["the weights don't fit the model.", *lines]))


def load_leniently(module: torch.nn.Module, weights: Weights) -> tuple[list[str], list[str]]:
    """Load what fits, and return the missing and the unexpected names. A tie needs only one of its names.

    Missing names are the model's: keys of its state dict, with `_orig_mod` and the like. Unexpected names
    are the checkpoint's: keys of `weights` or of its extras.
    """
    fitted, original = _fitted(module, weights)
    if has_own_loader(module) and any(new != old for new, old in original.items()):
        # Its loader may see to the wrappers itself.
        as_given = _load(module, weights)
        if not as_given[1]:
            return as_given
    missing, unexpected = _load(module, fitted)
    return missing, [original.get(name, name) for name in unexpected]


def not_allowed(names: list[str], globs: tuple[str, ...]) -> list[str]:
    """The names that no glob matches, with or without their wrappers."""
    allowed = set(matching([*names, *map(bare, names)], globs))
    return [name for name in names if allowed.isdisjoint((name, bare(name)))]


def _fitted(module: torch.nn.Module, weights: Weights) -> tuple[Weights, dict[str, str]]:
    """The weights with the model's wrappers in their names, and the former name of each."""
    modules = [name for name, _ in module.named_modules(remove_duplicate=False)]
    names = model_names([*weights, *weights.extras], module.state_dict(keep_vars=True), modules)
    versions = {bare(name): found for name, found in weights.metadata.items()}
    moved = {name: versions[bare(name)] for name in modules if bare(name) in versions}
    is_same = all(old == new for old, new in names.items())
    fitted = Weights(
        {names[name]: tensor for name, tensor in weights.items()},
        weights.metadata if is_same else weights.metadata | moved,
        {names[name]: value for name, value in weights.extras.items()},
    )
    return fitted, {new: old for old, new in names.items()}


def _load(module: torch.nn.Module, weights: Weights) -> tuple[list[str], list[str]]:
    own = module.state_dict(keep_vars=True)
    try:
        with user_code("loading the weights"):
            if has_own_loader(module):
                return load_watched(module, to_state_dict(weights))
            result = module.load_state_dict(to_state_dict(weights), strict=False)
    except WeightsmithError as error:
        # Shapes are compared only after a failure, since a module's own hooks may resize it to fit.
        if "size mismatch" in str(error) and (misshapen := _other_shapes(module, weights, weights)):
            hint = f" {WRONG_ENTRY}" if len(misshapen) == len(own.keys() & weights.keys()) else ""
            raise WeightsmithError(
                f"the weights don't fit the model: {listing(misshapen, 3)}. "
                f"Check the model's arguments.{hint}"
            ) from error
        raise
    loaded = {id(own[name]) for name in weights if name in own}
    missing = [name for name in dict.fromkeys(result.missing_keys) if id(own.get(name)) not in loaded]
    return missing, list(result.unexpected_keys)


def _refuse_broken_ties(module: torch.nn.Module, weights: Weights) -> None:
    """torch lets the last of a tie's names win, and the model would not be the one that was trained."""
    first_names: dict[int, str] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if name not in weights:
            continue
        first = first_names.setdefault(id(parameter), name)
        if weights[first] is not weights[name] and tensor_digest(weights[first]) != tensor_digest(
            weights[name]
        ):
            raise WeightsmithError(
                f"the weights don't fit the model: it ties {first} to {name}, and in the checkpoint they "
                "differ. Check the model's arguments."
            )


def _other_shapes(module: torch.nn.Module, weights: Weights, names: Iterable[str]) -> list[str]:
    own = module.state_dict(keep_vars=True)
    return [
        f"{name} is {list(weights[name].shape)} in the checkpoint and {list(own[name].shape)} in the model"
        for name in names
        if name in weights and _has_other_shape(own.get(name), weights[name].shape)
    ]


def _has_other_shape(own: object, shape: tuple[int, ...]) -> bool:
    return isinstance(own, torch.Tensor) and not torch.nn.parameter.is_lazy(own) and own.shape != shape
