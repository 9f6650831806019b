"""Loading weights strictly, and saying how they would fit when they don't."""

from collections import Counter
from collections.abc import Collection

import torch

from weightsmith.errors import WeightsmithError, listing
from weightsmith.models.bridge import to_state_dict
from weightsmith.models.targets import user_code
from weightsmith.schema.model import Load
from weightsmith.tensors.digests import tensor_digest
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.select import matching
from weightsmith.units import counted


def load_strictly(module: torch.nn.Module, weights: Weights, allowed: Load) -> None:
    missing, unexpected = load_leniently(module, weights)
    missing = _without(missing, matching(missing, allowed.allow_missing))
    unexpected = _without(unexpected, matching(unexpected, allowed.allow_unexpected))
    if not missing and not unexpected:
        _refuse_broken_ties(module, weights)
        return
    lines = ["the weights don't fit the model."]
    if missing:
        lines.append(f"  missing from the checkpoint ({counted(len(missing), 'tensor')}): {listing(missing)}")
    if unexpected:
        lines.append(
            f"  unexpected by the model ({counted(len(unexpected), 'tensor')}): {listing(unexpected)}"
        )
    raise WeightsmithError("\n".join([*lines, f"  {_remedy(missing, unexpected)}"]))


def load_leniently(module: torch.nn.Module, weights: Weights) -> tuple[list[str], list[str]]:
    """Load what fits, and return the missing and unexpected names. A tie needs only one of its names."""
    own = module.state_dict(keep_vars=True)
    misshapen = [
        f"{name} is {list(tensor.shape)} in the checkpoint and {list(own[name].shape)} in the model"
        for name, tensor in weights.items()
        if _has_other_shape(own.get(name), tensor.shape)
    ]
    try:
        with user_code("loading the weights"):
            result = module.load_state_dict(to_state_dict(weights), strict=False)
    except WeightsmithError as error:
        # Only after a failure: a module's own hooks may resize it to fit.
        if misshapen and "size mismatch" in str(error):
            raise WeightsmithError(
                f"the weights don't fit the model: {listing(misshapen, 3)}. Check the model's arguments."
            ) from error
        raise
    loaded = {id(own[name]) for name in weights if name in own}
    missing = [name for name in result.missing_keys if id(own.get(name)) not in loaded]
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


def _has_other_shape(own: object, shape: tuple[int, ...]) -> bool:
    return isinstance(own, torch.Tensor) and not torch.nn.parameter.is_lazy(own) and own.shape != shape


def _without(names: list[str], removed: Collection[str]) -> list[str]:
    return [name for name in names if name not in removed]


def _remedy(missing: list[str], unexpected: list[str]) -> str:
    if prefix := _prefix_between(unexpected, set(missing)):
        return f"The checkpoint's names have the prefix '{prefix}': set source.strip_prefix: {prefix}"
    if prefix := _prefix_between(missing, set(unexpected)):
        rule = f"{{pattern: '^', to: '{prefix}'}}"
        return f"The model's names have the prefix '{prefix}': set source.rename: [{rule}]"
    return (
        "Check the model's arguments, or name the exceptions in load.allow_missing and load.allow_unexpected."
    )


def _prefix_between(longer: list[str], shorter: set[str]) -> str | None:
    """The prefix that turns the most of `shorter` into names of `longer`, if it does so for half of them."""
    prefixes = Counter(
        name[: index + 1]
        for name in longer
        for index, character in enumerate(name)
        if character == "." and name[index + 1 :] in shorter
    )
    for prefix, count in prefixes.most_common(1):
        if 2 * count >= len(shorter):
            return prefix
    return None
