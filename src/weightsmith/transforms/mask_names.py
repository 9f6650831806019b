"""Which tensor each hard mask is for. Training code spells the names in many ways."""

from collections.abc import Collection, Mapping, Sequence

from weightsmith.errors import WeightsmithError, listing, nearest
from weightsmith.transforms.rename import unwrapping_for
from weightsmith.units import counted


def mask_targets(
    masks: Collection[str], namings: Sequence[Mapping[str, str | None]]
) -> dict[str, str | None]:
    """Each mask's tensor, by its final name. A naming maps the names at one stage to the final ones.

    The first naming that fits all the masks is taken: a mixture could put a mask on the wrong layer when
    a renaming shifts numbers.
    """
    attempts = []
    for names in namings:
        attempts.append(_match(masks, names))
        if len(attempts[-1]) == len(masks) and any(attempts[-1].values()):
            return attempts[-1]
    best = max(attempts, key=len)
    strays = [mask for mask in masks if mask not in best]
    if not strays:
        raise WeightsmithError("source.mask: every mask is for a tensor that source.strip_prefix leaves out")
    match = nearest(strays[0].replace("-", "."), list(namings[0])[:2000])
    hint = f"The nearest is '{match}'." if match else f"The tensors are {listing(namings[0])}."
    raise WeightsmithError(
        f"source.mask: no tensor matches {counted(len(strays), 'mask')} of {len(masks):,}: "
        f"{listing(strays)}. {hint} Is the mask from another model?"
    )


def _match(masks: Collection[str], names: Mapping[str, str | None]) -> dict[str, str | None]:
    by_spelling: dict[str, list[str]] = {}
    for name, spelling in _spellings(names).items():
        by_spelling.setdefault(spelling, []).append(name)
    found = {}
    for mask, spelling in _spellings(masks).items():
        if mask in names:
            fitting = [mask]
        else:
            # torch's pruning buffers are often saved on their own, as `weight_mask`.
            tries = (mask.replace("-", "."), spelling, spelling.removesuffix("_mask"))
            fitting = next((by_spelling[each] for each in tries if each in by_spelling), [])
        if len(fitting) > 1:
            raise WeightsmithError(
                f"source.mask: '{mask}' could be for any of {listing(fitting)}. Name it as its tensor is."
            )
        if fitting:
            found[mask] = names[fitting[0]]
    return found


def _spellings(names: Collection[str]) -> dict[str, str]:
    """Each name with dots for dashes, and without wrappers."""
    dotted = {name: name.replace("-", ".") for name in names}
    unwrap = unwrapping_for(dotted.values())
    return {name: unwrap(spelling) for name, spelling in dotted.items()}
