"""Which of a script's checkpoints some tensors are from, judged by their values, and under which names."""

import contextlib
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.find import TOP, candidates, find_weights
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.checkpoints.search.candidates import tensor_groups
from weightsmith.errors import WeightsmithError, listing
from weightsmith.models.loading import without_wrappers
from weightsmith.models.torch_interop import to_torch
from weightsmith.record.draft import InexpressibleError
from weightsmith.record.snapshots import Fingerprint, fingerprint
from weightsmith.schema.source import Rename, Source
from weightsmith.storage.paths import portable_path
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.rename import renaming_for
from weightsmith.transforms.source import LoadedSource, load_source

_MOST_RULES = 8


@dataclass(eq=False)
class StateDict:
    """The tensors at one place in a checkpoint."""

    checkpoint: Checkpoint
    place: str
    weights: Weights
    # When the script first loaded the file.
    time: int = 0
    _by_shape: dict[tuple[int, ...], list[str]] = field(default_factory=lambda: defaultdict(list))

    def __post_init__(self) -> None:
        for name, tensor in self.weights.items():
            self._by_shape[tuple(tensor.shape)].append(name)

    def has(self, name: str, wanted: Fingerprint) -> bool:
        """Whether the tensor of this name has these values, after a cast if it takes one."""
        tensor = self.weights.get(name)
        if tensor is None or tuple(tensor.shape) != wanted.shape:
            return False
        return stored_fingerprint(tensor, wanted.dtype).digest == wanted.digest

    def names_with(self, wanted: Fingerprint) -> list[str]:
        return [name for name in self._by_shape.get(wanted.shape, ()) if self.has(name, wanted)]

    def count(self, tensors: Mapping[str, Fingerprint]) -> int:
        """How many of the tensors it holds. Constant ones could be from anywhere, and don't count."""
        return sum(1 for each in tensors.values() if not each.is_constant and self.names_with(each))

    def fingerprints(self) -> dict[str, Fingerprint]:
        return {name: stored_fingerprint(tensor, None) for name, tensor in self.weights.items()}

    def holds_just(self, tensors: Mapping[str, Fingerprint]) -> bool:
        return self.weights.keys() == tensors.keys() and all(self.has(*item) for item in tensors.items())

    def __str__(self) -> str:
        if self.place:
            return f"'{self.place}' in {self.checkpoint.path.name}"
        return self.checkpoint.path.name


@cache
def stored_fingerprint(tensor: Tensor, dtype: torch.dtype | None) -> Fingerprint:
    values = to_torch(tensor)
    return fingerprint(values.to(dtype or values.dtype))


def state_dicts(file: Path, time: int = 0) -> list[StateDict]:
    """All that `source.weights` could name in a file, the innermost first."""
    checkpoint = open_checkpoint(file)
    places = [group.place for group in tensor_groups(checkpoint.tree)]
    # A script may load each of a model's parts from an entry of its own.
    parents = Counter(place.rpartition("/")[0] for place in places if place)
    found = []
    for place in dict.fromkeys([*places, *(parent for parent, count in parents.items() if count > 1)]):
        with contextlib.suppress(WeightsmithError):
            found.append(StateDict(checkpoint, place, find_weights(checkpoint, place or TOP)[1], time))
    return found


def best_matches(choices: Sequence[StateDict], tensors: Mapping[str, Fingerprint]) -> list[StateDict]:
    """The state dicts that hold the most of these tensors, if any holds one. The smallest come first."""
    counts = {choice: choice.count(tensors) for choice in choices}
    most = max(counts.values(), default=0)
    best = [choice for choice in choices if most and counts[choice] == most]
    return sorted(best, key=lambda choice: (len(choice.weights), -choice.time))


@dataclass(frozen=True)
class Match:
    """A state dict, and the keys of `source` that give its tensors the names that are wanted."""

    state_dict: StateDict
    naming: Source

    def names(self) -> dict[str, str]:
        """The stored name of each tensor, by its new one."""
        renamed = renaming_for(self.state_dict.weights, self.naming)
        pairs = ((renamed(old), old) for old in self.state_dict.weights)
        return {new: old for new, old in pairs if new is not None}

    def load(self) -> LoadedSource:
        """What a recipe with this source starts from."""
        file = self.state_dict.checkpoint.path
        return load_source(
            replace(self.naming, weights=self.source(file.parent).get("weights")), lambda _: file
        )

    def source(self, root: Path) -> dict[str, Any]:
        checkpoint, place = self.state_dict.checkpoint, self.state_dict.place
        keys: dict[str, Any] = {"path": portable_path(checkpoint.path, root)}
        if place or [each.place for each in candidates(checkpoint)] != [""]:
            keys["weights"] = place or TOP
        if not self.naming.unwrap:
            keys["unwrap"] = False
        if self.naming.strip_prefix:
            keys["strip_prefix"] = self.naming.strip_prefix
        if self.naming.rename:
            keys["rename"] = [{"pattern": rule.pattern, "to": rule.to} for rule in self.naming.rename]
        if self.naming.fold:
            keys["fold"] = list(self.naming.fold)
        return keys


def as_stored(state_dict: StateDict) -> Match:
    return Match(state_dict, Source(str(state_dict.checkpoint.path)))


def match(state_dict: StateDict, tensors: Mapping[str, Fingerprint], for_model: bool) -> Match:
    """Find the naming. A model is loaded with or without wrappers, while a file has exact names."""
    spelled = without_wrappers if for_model else str
    # For each wanted name, the stored tensors that it could be.
    sources = {name: found for name, each in tensors.items() if (found := state_dict.names_with(each))}
    telling = {name: found for name, found in sources.items() if not tensors[name].is_constant} or sources

    def misnamed(naming: Source) -> list[str]:
        renamed = renaming_for(state_dict.weights, naming)
        new_names = [new for old in state_dict.weights if (new := renamed(old)) is not None]
        if len(set(new_names)) < len(new_names):
            return [*telling, "two names are the same"]
        taken = {spelled(name) for name in new_names}
        # A tied tensor needs only one of its names.
        right = {
            tensors[name]
            for name, found in telling.items()
            if spelled(name) in {spelled(renamed(old) or "") for old in found}
        }
        return [name for name in telling if tensors[name] not in right or not (for_model or name in taken)]

    plain = as_stored(state_dict).naming
    namings = [plain, replace(plain, unwrap=False)]
    unwrapped = renaming_for(state_dict.weights, plain)
    for name, found in list(telling.items())[:3]:
        olds = [unwrapped(old) or "" for old in found]
        prefixes = [old.removesuffix(spelled(name)) for old in olds if old.endswith(f".{spelled(name)}")]
        namings += [replace(plain, strip_prefix=prefix) for prefix in prefixes]
    naming = min(namings, key=lambda each: len(misnamed(each)))

    while wrong := misnamed(naming):
        renamed = renaming_for(state_dict.weights, naming)
        new = spelled(wrong[0])
        olds = [old for old in map(renamed, telling[wrong[0]]) if old is not None]
        old = max(olds, key=lambda old: _shared_start(old[::-1], new[::-1]), default="")
        options = [replace(naming, rename=(*naming.rename, rule)) for rule in _rules(old, new)]
        better = min(options, key=lambda each: len(misnamed(each)), default=naming)
        if len(misnamed(better)) >= len(wrong) or len(better.rename) > _MOST_RULES:
            raise InexpressibleError(
                f"the script renames the tensors of {state_dict} in a way that a few rules of "
                f"source.rename don't give, as for {listing(wrong, 3)}"
            )
        naming = better
    return Match(state_dict, naming)


def _rules(old: str, new: str) -> Iterator[Rename]:
    """Rules that turn one name into another, the most natural first."""
    olds, news = old.split("."), new.split(".")
    tail = _shared_start(olds[::-1], news[::-1])
    old_start, new_start = olds[: len(olds) - tail], news[: len(news) - tail]
    head = _shared_start(old_start, new_start)

    def pattern(parts: Sequence[str]) -> str:
        return re.escape(".".join(parts))

    if not old:
        return
    if tail:
        yield Rename(f"^{pattern([*old_start, ''])}", ".".join([*new_start, ""]))
    if head and tail:
        yield Rename(pattern(["", *old_start[head:], ""]), ".".join(["", *new_start[head:], ""]))
        # Keep the next part too, for a name that only gains one.
        following = olds[len(old_start)]
        yield Rename(
            pattern(["", *old_start[head:], following]) + r"\b", ".".join(["", *new_start[head:], following])
        )
        for kept in range(head - 1, 0, -1):
            yield Rename(pattern(["", *old_start[kept:], ""]), ".".join(["", *new_start[kept:], ""]))
    if head and not tail:
        yield Rename(pattern(["", *olds[head:]]) + "$", ".".join(["", *news[head:]]))
    if len(olds) == len(news) and olds[0] != news[0]:
        yield Rename(f"^{pattern([olds[0], ''])}", f"{news[0]}.")
    yield Rename(f"^{pattern(olds)}$", new)


def _shared_start(first: Sequence[str], second: Sequence[str]) -> int:
    pairs = zip(first, second, strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def globs_for(chosen: Collection[str], names: Collection[str]) -> list[str]:
    """Few globs that match the chosen names, and none of the other `names`."""
    others = [name for name in names if name not in chosen]
    prefixes = {name[: end.end()] for name in others for end in re.finditer(r"\.", name)}
    endings = {name.rpartition(".")[2] for name in others}
    by_start: dict[str, str] = {}
    for name in chosen:
        starts = (name[: end.end()] for end in re.finditer(r"\.", name))
        start = next((start for start in starts if start not in prefixes), None)
        by_start[name] = f"{start}*" if start else name
    counts = Counter(by_start.values())
    globs: dict[str, None] = {}
    for name, glob in by_start.items():
        parent, _, ending = name.rpartition(".")
        if counts[glob] == 1 and len(counts) > 2 and parent and ending not in endings:
            glob = f"*.{ending}"
        globs[glob] = None
    return list(globs)
