"""Loading weights into a model, and saying what is wrong when they don't fit.

torch.compile, DataParallel and their like wrap a module, and so add a segment to its tensors' names, at any
depth. Names are matched with or without these wrappers.
"""

from collections.abc import Collection, Iterable, Mapping

import torch

from weightsmith.checkpoints.search.state_dicts import is_module_state
from weightsmith.errors import WeightsmithError, listing
from weightsmith.models.custom_loading import has_own_loader, load_watched
from weightsmith.models.load_hints import WRONG_ENTRY, load_hints
from weightsmith.models.targets import UserCodeError, user_code
from weightsmith.models.torch_interop import to_state_dict
from weightsmith.schema.model import Load
from weightsmith.tensors.digests import tensor_digest
from weightsmith.tensors.weights import Weights
from weightsmith.text import counted
from weightsmith.transforms.select import matching

_WRAPPERS = frozenset(
    {"module", "_orig_mod", "_fsdp_wrapped_module", "_fpw_module", "_checkpoint_wrapped_module"}
)


def load_strictly(module: torch.nn.Module, weights: Weights, allowed: Load) -> None:
    """Load the weights, and raise if any are missing or unexpected beyond what `allowed` names."""
    missing, unexpected = load_leniently(module, weights)
    missing = without_allowed(missing, allowed.allow_missing)
    unexpected = without_allowed(unexpected, allowed.allow_unexpected)
    renamed, _ = _with_model_names(module, weights)
    if not missing and not unexpected:
        _refuse_broken_ties(module, renamed)
        return
    lines = []
    if missing:
        lines.append(_describe_missing(missing))
    if unexpected:
        lines.append(_describe_unexpected(unexpected))
    lines += _shape_mismatches(module, renamed, missing)[:3]
    lines += load_hints(
        missing=[without_wrappers(name) for name in missing],
        unexpected=[without_wrappers(name) for name in unexpected],
        in_checkpoint=dict.fromkeys(map(without_wrappers, weights)),
        in_model=dict.fromkeys(map(without_wrappers, module.state_dict(keep_vars=True))),
    )
    raise _incompatible(lines)


def load_leniently(module: torch.nn.Module, weights: Weights) -> tuple[list[str], list[str]]:
    """Load what fits, and return the missing and the unexpected names. A tie needs only one of its names.

    Missing names are the model's: keys of its state dict, with `_orig_mod` and the like. Unexpected names
    are the checkpoint's: keys of `weights` or of its extras. A plain entry that belongs to no module, such
    as `epoch`, is never unexpected: the checkpoint's own loader takes it out first.
    """
    renamed, original_names = _with_model_names(module, weights)
    if has_own_loader(module) and any(new != old for new, old in original_names.items()):
        # The model's own loader may handle the wrappers itself, so it first gets the names as they are.
        missing, unexpected = _load(module, weights)
        if not unexpected:
            return missing, unexpected
    missing, unexpected = _load(module, renamed)
    return missing, [original_names.get(name, name) for name in unexpected]


def missing_tied_names(module: torch.nn.Module, weights: Weights) -> dict[str, str]:
    """The model's names that the weights have only under another name of a tie, each with that name."""
    state = module.state_dict(keep_vars=True)
    tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    if len(set(map(id, tensors.values()))) == len(tensors):
        return {}
    renamed, original_names = _with_model_names(module, weights)
    loaded = {id(tensor): name for name, tensor in reversed(tensors.items()) if name in renamed}
    missing = {}
    for name, tensor in tensors.items():
        if name in renamed or id(tensor) not in loaded:
            continue
        in_model = loaded[id(tensor)]
        stored_as = original_names[in_model]
        # The new name has wrappers only if the stored one has kept them.
        missing[name if stored_as == in_model else without_wrappers(name)] = stored_as
    return missing


def refuse_incompatible_keys(missing: list[str], unexpected: list[str], allowed: Load) -> None:
    """Raise as `load_strictly` does, for a model that its own library has loaded."""
    lines = []
    if missing := without_allowed(missing, allowed.allow_missing):
        lines.append(_describe_missing(missing))
        lines.append("They would be random. Use a checkpoint that was trained for this task and class.")
    if unexpected := without_allowed(unexpected, allowed.allow_unexpected):
        lines.append(_describe_unexpected(unexpected))
        lines.append("If the model needs none of them, list them under load.allow_unexpected.")
    if lines:
        raise _incompatible(lines)


def without_wrappers(name: str) -> str:
    """`encoder._orig_mod.fc.weight` as `encoder.fc.weight`."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def without_allowed(names: list[str], globs: tuple[str, ...]) -> list[str]:
    """The names that no glob matches, with or without their wrappers."""
    allowed = set(matching([*names, *map(without_wrappers, names)], globs))
    return [name for name in names if name not in allowed and without_wrappers(name) not in allowed]


def _with_model_names(module: torch.nn.Module, weights: Weights) -> tuple[Weights, dict[str, str]]:
    """The weights with the model's wrappers in their names, and the checkpoint's name for each new one."""
    modules = [name for name, _ in module.named_modules(remove_duplicate=False)]
    new_names = _model_names([*weights, *weights.extras], module.state_dict(keep_vars=True), modules)
    metadata = weights.metadata
    if any(old != new for old, new in new_names.items()):
        # Each module looks its version up under its own name.
        versions = {without_wrappers(name): version for name, version in metadata.items()}
        metadata = metadata | {
            name: versions[without_wrappers(name)] for name in modules if without_wrappers(name) in versions
        }
    tensors = {new_names[name]: tensor for name, tensor in weights.items()}
    extras = {new_names[name]: value for name, value in weights.extras.items()}
    return Weights(tensors, metadata, extras), {new: old for old, new in new_names.items()}


def _model_names(names: Collection[str], keys: Collection[str], modules: Iterable[str]) -> dict[str, str]:
    """Each of a checkpoint's `names`, with the wrappers that the model has and without the others.

    `keys` are those of the model's state dict, and `modules` the names of its modules.
    """
    keys_by_unwrapped: dict[str, list[str]] = {}
    for key in keys:
        keys_by_unwrapped.setdefault(without_wrappers(key), []).append(key)
    # A wrapper comes before the module inside it, so the innermost wins.
    modules_by_unwrapped = {without_wrappers(module): module for module in modules}

    def in_model(name: str) -> str:
        if name in keys:
            return name
        candidates = keys_by_unwrapped.get(without_wrappers(name), [])
        if len(candidates) == 1:
            return candidates[0]
        if candidates:
            return name
        # The model has no such tensor, but the loading hook of the module that it belongs to may know it.
        return _below_its_module(name, modules_by_unwrapped)

    taken = set(names)
    new_names = {}
    for name in names:
        new_name = in_model(name)
        if new_name in taken:
            new_name = name
        new_names[name] = new_name
        taken.add(new_name)
    return new_names


def _below_its_module(name: str, modules_by_unwrapped: Mapping[str, str]) -> str:
    """`name`, starting with the model's own name for the deepest module on its path."""
    parts = without_wrappers(name).split(".")
    for depth in reversed(range(len(parts))):
        if module := modules_by_unwrapped.get(".".join(parts[:depth])):
            return ".".join([module, *parts[depth:]])
    return name


def _load(module: torch.nn.Module, weights: Weights) -> tuple[list[str], list[str]]:
    """Load the weights under the names that they have, and return the missing and the unexpected names."""
    state = module.state_dict(keep_vars=True)
    try:
        with user_code("loading the weights"):
            if has_own_loader(module):
                missing, unexpected = load_watched(module, to_state_dict(weights))
                return missing, without_plain_entries(unexpected, weights)
            result = module.load_state_dict(to_state_dict(weights), strict=False)
    except UserCodeError as error:
        # Shapes are compared only after torch has refused one, since a module's hooks may resize it to fit.
        if "size mismatch" not in str(error.__cause__):
            raise
        mismatches = _shape_mismatches(module, weights, weights)
        if not mismatches:
            raise
        message = f"the weights don't fit the model: {listing(mismatches, 3)}. Check the model's arguments."
        if len(mismatches) == len(state.keys() & weights.keys()):
            message += f" {WRONG_ENTRY}"
        raise WeightsmithError(message) from error
    # A tied tensor is not missing if it was loaded under another of its names.
    loaded = {id(state[name]) for name in weights if name in state}
    missing = [name for name in dict.fromkeys(result.missing_keys) if id(state.get(name)) not in loaded]
    return missing, without_plain_entries(result.unexpected_keys, weights)


def without_plain_entries(names: list[str], weights: Weights) -> list[str]:
    """The names, less those of the weights' plain entries that belong to no module."""
    return [name for name in names if name not in weights.extras or is_module_state(name)]


def _refuse_broken_ties(module: torch.nn.Module, weights: Weights) -> None:
    """Raise if the model ties parameters that differ in the checkpoint.

    torch lets the last of a tie's names win, and the model would not be the one that was trained.
    """
    first_names: dict[int, str] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if name not in weights:
            continue
        first = first_names.setdefault(id(parameter), name)
        if weights[first] is weights[name]:
            continue
        if tensor_digest(weights[first]) != tensor_digest(weights[name]):
            raise WeightsmithError(
                f"the weights don't fit the model: it ties {first} to {name}, and in the checkpoint they "
                "differ. Check the model's arguments."
            )


def _shape_mismatches(module: torch.nn.Module, weights: Weights, names: Iterable[str]) -> list[str]:
    """A phrase for each of `names` that has another shape in the checkpoint than in the model."""
    state = module.state_dict(keep_vars=True)
    mismatches = []
    for name in names:
        tensor = state.get(name)
        if name not in weights or not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
            continue
        saved_shape = list(weights[name].shape)
        if saved_shape != list(tensor.shape):
            mismatches.append(
                f"{name} is {saved_shape} in the checkpoint and {list(tensor.shape)} in the model"
            )
    return mismatches


def _describe_missing(names: list[str]) -> str:
    return f"missing from the checkpoint ({counted(len(names), 'tensor')}): {listing(names)}"


def _describe_unexpected(names: list[str]) -> str:
    return f"unexpected by the model ({counted(len(names), 'tensor')}): {listing(names)}"


def _incompatible(lines: list[str]) -> WeightsmithError:
    return WeightsmithError("\n  ".join(["the weights don't fit the model.", *lines]))
