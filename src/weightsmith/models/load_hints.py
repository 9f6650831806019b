"""What to change when a checkpoint's names are not the model's, told from the names alone."""

import re
from collections import Counter
from collections.abc import Collection, Iterator

# What stands for a parameter, `{}`, under each reparametrization. The first name tells which one it is.
_SPELLINGS: dict[str, dict[str, tuple[str, ...]]] = {
    "weight_norm": {
        "old": ("{}_g", "{}_v"),
        "new": ("parametrizations.{}.original0", "parametrizations.{}.original1"),
    },
    "spectral_norm": {
        "old": ("{}_u", "{}_v", "{}_orig"),
        "new": ("parametrizations.{}.0._u", "parametrizations.{}.0._v", "parametrizations.{}.original"),
    },
}

WRONG_ENTRY = (
    "Is this the right file, and the right entry of it? `weightsmith inspect` lists a checkpoint's entries, "
    "and source.weights chooses one."
)


def remedies(
    missing: list[str], unexpected: list[str], given: Collection[str], own: Collection[str]
) -> list[str]:
    """Sentences, the likeliest first. `given` are all the checkpoint's names, and `own` all the model's."""
    found = [*_prefix(missing, unexpected), *_norms(missing, given, own), *_masks(missing, unexpected, given)]
    if found:
        return found
    if 2 * len(set(given) - set(unexpected)) < min(len(given), len(own)):
        return [
            f"Few of the names agree, or none. {WRONG_ENTRY} "
            "If only the names differ, map them with source.rename."
        ]
    return [
        "Check the model's arguments, or name the exceptions in load.allow_missing and load.allow_unexpected."
        + (" A missing tensor keeps the value that the constructor gave it." if missing else "")
    ]


def _prefix(missing: list[str], unexpected: list[str]) -> Iterator[str]:
    if prefix := _prefix_between(unexpected, set(missing)):
        yield f"The checkpoint's names have the prefix '{prefix}': set source.strip_prefix: {prefix}"
    elif prefix := _prefix_between(missing, set(unexpected)):
        rule = f"{{pattern: '^', to: '{prefix}'}}"
        yield f"The model's names have the prefix '{prefix}': set source.rename: [{rule}]"


def _prefix_between(longer: list[str], shorter: set[str]) -> str | None:
    """The prefix that turns the most of `shorter` into names of `longer`, if it does so for enough."""
    prefixes = Counter(
        name[: index + 1]
        for name in longer
        for index, character in enumerate(name)
        if character == "." and name[index + 1 :] in shorter
    )
    for prefix, count in prefixes.most_common(1):
        # A third must match, since under weight norm only one of a layer's three tensors keeps its name.
        if 3 * count >= len(shorter):
            return prefix
    return None


def _norms(missing: list[str], given: Collection[str], own: Collection[str]) -> Iterator[str]:
    for norm, styles in _SPELLINGS.items():
        saved, built = _reparametrized(given, styles), _reparametrized(own, styles)
        words = norm.replace("_", " ")
        if any(name in missing for name in saved.keys() - built.keys()):
            yield f"The checkpoint has {words}, and the model has none: set source.fold: [{norm}]"
        if any(name in given for name in built.keys() - saved.keys()):
            yield (
                f"The model has {words}, and these weights have it folded in. Take {norm} out of source.fold "
                f"if it is there, or else make the model without {words}."
            )
        differing = [name for name in saved if built.get(name, saved[name]) != saved[name]]
        if differing and not set(missing).isdisjoint(_spelled(differing[0], styles[built[differing[0]]])):
            pairs = zip(styles[saved[differing[0]]], styles[built[differing[0]]], strict=True)
            leaves = "|".join(dict.fromkeys(name.rpartition(".")[2] for name in differing))
            # Both norms have a `_v`, so where a checkpoint mixes them the rules name their layers.
            is_alone = sum(name.endswith("_v") for name in given) <= len(differing) == len(saved)
            layers = "|".join(dict.fromkeys(re.escape(name[: name.rfind(".") + 1]) for name in differing))
            start = r"(^|\.)" if is_alone else f"^({layers})"
            rules = ", ".join(
                "{pattern: '%s', to: '\\1%s'}"  # noqa: UP031
                % (start + old.replace(".", r"\.").format(f"({leaves})") + "$", new.format(r"\2"))
                for old, new in pairs
            )
            yield (
                f"torch has two spellings of {words}, and the checkpoint and the model differ in theirs: "
                f"set source.rename: [{rules}]"
            )


def _spelled(name: str, spellings: tuple[str, ...]) -> list[str]:
    layer, dot, leaf = name.rpartition(".")
    return [layer + dot + spelling.format(leaf) for spelling in spellings]


def _reparametrized(names: Collection[str], styles: dict[str, tuple[str, ...]]) -> dict[str, str]:
    """The parameters that `names` stand for under one norm, each with its style of spelling."""
    found = {}
    for style, spellings in styles.items():
        pattern = re.compile(r"(.*\.|)" + spellings[0].replace(".", r"\.").format(r"(\w+)"))
        for match in filter(None, map(pattern.fullmatch, names)):
            if all(name in names for name in _spelled(match[1] + match[2], spellings)):
                found[match[1] + match[2]] = style
    return found


def _masks(missing: list[str], unexpected: list[str], given: Collection[str]) -> Iterator[str]:
    stems = [name.removesuffix("_mask") for name in missing if name.endswith("_mask")]
    if pruned := [stem for stem in stems if f"{stem}_orig" in missing and stem in given]:
        yield (
            f"The model prunes {pruned[0]} with torch.nn.utils.prune, but a checkpoint's _orig and _mask "
            "tensors are multiplied into one when it is read. Make the model without pruning."
        )
    elif soft := _soft_mask(missing, given):
        yield (
            f"The model's layers have the mask {soft}, and these weights don't. source.mask.soft multiplies "
            "the masks into the weights and removes them: make the model from plain layers, or take "
            "source.mask out."
        )
    elif soft := _soft_mask(unexpected, given):
        yield (
            f"The checkpoint's layers have the mask {soft}, and the model's don't. If it is a soft mask, "
            f"apply it with source.mask: {{soft: {soft}, initial_value: AS_IN_TRAINING}}"
        )


def _soft_mask(names: list[str], given: Collection[str]) -> str | None:
    parts = (name.rpartition(".") for name in names)
    return next(
        (leaf for layer, dot, leaf in parts if "mask" in leaf and f"{layer}{dot}weight" in given), None
    )
