"""`format: torch`: a state dict that plain `torch.load` reads, bare or in an envelope.

An envelope is the dictionary that a consumer's loader wants around the weights. A place is the path to one
of its entries, such as `ema/state_dict`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.formats.base import Details, Uses
from weightsmith.formats.weights_format import WeightsFormat
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.schema.base import Options, Target, doc

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.tensors.weights import Weights


OPTIMIZER_KEY = "optimizer"


class Envelope(Options, frozen=True):
    """The entries of the dictionary around the state dict. In each key, `/` separates levels."""

    weights: Annotated[str, doc("The key that the state dict goes under.", min_length=1)]
    copy: Annotated[tuple[str, ...], doc("Entries of the source checkpoint to bring along.")] = ()
    set: Annotated[dict[str, Any], doc("Entries with fixed values.")] = {}  # noqa: RUF012
    optimizer: Annotated[Target | None, doc("Stores a fresh optimizer's state under 'optimizer'.")] = None

    @property
    def moved(self) -> dict[str, str]:
        """For each entry of `set` that is `{_checkpoint_: PLACE}`, that place."""
        marked = {
            place: value for place, value in self.set.items() if isinstance(value, dict) and len(value) == 1
        }
        return {
            place: str(value["_checkpoint_"]) for place, value in marked.items() if "_checkpoint_" in value
        }

    def __post_init__(self) -> None:
        # Each place in the envelope, with the key that writes it.
        places = [(self.weights, "weights")]
        places += [(place, "copy") for place in self.copy]
        places += [(place, "set") for place in self.set]
        if self.optimizer:
            places.append((OPTIMIZER_KEY, "optimizer"))
        for index, (place, key) in enumerate(places):
            if "" in place.split("/"):
                raise ValueError(f"{key} has the key '{place}', in which a level has no name")
            for earlier_place, earlier_key in places[:index]:
                if (earlier_key, key) == ("copy", "set") and place.startswith(f"{earlier_place}/"):
                    continue
                if f"{place}/".startswith(f"{earlier_place}/") or earlier_place.startswith(f"{place}/"):
                    shared = min(place, earlier_place, key=len)
                    raise ValueError(f"{earlier_key} and {key} would both write '{shared}'. Remove one.")


class TorchOptions(ArtifactOptions, frozen=True, kw_only=True):
    """The keys of `format: torch`."""

    envelope: Annotated[Envelope | None, doc("A dictionary around the state dict.")] = None


class TorchFormat(WeightsFormat[TorchOptions]):
    """The zip archive of `torch.save`, written and read back without torch."""

    options_type = TorchOptions
    suffix = ".pt"
    is_renamable = True
    other_suffixes = (".pth", ".ckpt", ".bin", ".th", ".pth.tar", ".pt.tar")
    keeps_state_dict = True

    def validate(self) -> None:
        super().validate()
        if self.copied_entries() and self.job.spec.source == "model":
            raise WeightsmithError("envelope.copy needs a checkpoint, and the recipe has `source: model`")

    def uses(self) -> Uses:
        return Uses(model=bool(self.options.envelope and self.options.envelope.optimizer))

    def copied_entries(self) -> Collection[str]:
        if self.options.envelope is None:
            return ()
        return (*self.options.envelope.copy, *self.options.envelope.moved.values())

    def fingerprint(self, materials: Materials) -> dict[str, str]:
        from weightsmith.tensors.digests import data_digest

        if self.options.envelope is None:
            return {}
        copied = _copied_entries(self.options.envelope, materials)
        return {f"the entry '{place}'": data_digest(value) for place, value in copied.items()}

    def write_weights(self, weights: Weights, materials: Materials, path: Path) -> Details:
        from weightsmith.checkpoints.writers.torch import write_torch

        envelope = self.options.envelope
        tree: Mapping[str, Any] = weights
        if envelope:
            tree = _nested({envelope.weights: weights} | _other_entries(envelope, materials))
        write_torch(path, tree, materials.threads)
        return {}

    def read(self, path: Path) -> Weights:
        """The state dict exactly as written. Our own file needs none of the guesses of `find_weights`."""
        from weightsmith.checkpoints.find import entry_at
        from weightsmith.checkpoints.open import open_checkpoint
        from weightsmith.checkpoints.plain import to_plain
        from weightsmith.checkpoints.tree import AttributedDict
        from weightsmith.tensors.tensor import Tensor
        from weightsmith.tensors.weights import Weights

        envelope = self.options.envelope
        place = envelope.weights if envelope else ""
        state = entry_at(open_checkpoint(path), place)
        if not isinstance(state, dict):
            raise WeightsmithError(f"{path} holds no state dict where one was written")
        tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
        extras = {name: value for name, value in state.items() if name not in tensors}
        metadata = None
        if isinstance(state, AttributedDict):
            metadata = state.attributes.get("_metadata")
        return Weights(tensors, to_plain(metadata), to_plain(extras))

    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        results = super().check(materials, path, details)
        if self.options.envelope:
            results["envelope"] = _check_envelope(self.options.envelope, materials, path)
        return results


def _copied_entries(envelope: Envelope, materials: Materials) -> dict[str, Any]:
    """What the envelope takes from the checkpoint, as plain data, by place. `set` replaces values in it."""
    from weightsmith.checkpoints.entries import entry, inside, is_mapping
    from weightsmith.checkpoints.plain import to_plain
    from weightsmith.checkpoints.references import Unresolved

    def stored(place: str) -> Any:
        return entry(materials.source().checkpoint, place)

    def copied(node: Any, place: str) -> Any:
        if place in envelope.moved:
            return to_plain(stored(envelope.moved[place]))
        if place in envelope.set:
            return envelope.set[place]
        below = [each.removeprefix(f"{place}/") for each in envelope.set if each.startswith(f"{place}/")]
        if not below:
            return to_plain(node)
        if not (node is None or is_mapping(node)):
            raise WeightsmithError(f"'{place}' is no mapping, so envelope.set can't write into it")
        entries = dict.fromkeys(each.partition("/")[0] for each in below) | dict(inside(node))
        return {name: copied(item, f"{place}/{name}") for name, item in entries.items()}

    key = "envelope.copy"
    try:
        entries = {place: copied(stored(place), place) for place in envelope.copy}
        key = "envelope.set"
        return entries | {place: copied(None, place) for place in envelope.moved}
    except Unresolved as error:
        raise WeightsmithError(
            f"{key}: {error}. Copy only the places that are needed, "
            "or give this one a value in envelope.set, with / between its levels."
        ) from None
    except WeightsmithError as error:
        raise WeightsmithError(f"{key}: {error}") from None


def _other_entries(envelope: Envelope, materials: Materials) -> dict[str, Any]:
    """Everything in the envelope but the weights, by place, in the order of the file."""
    taken = _copied_entries(envelope, materials)
    entries = {place: taken[place] for place in envelope.copy}
    copied = tuple(f"{place}/" for place in envelope.copy)
    for place, value in envelope.set.items():
        if not place.startswith(copied):
            entries[place] = taken.get(place, value)
    if envelope.optimizer:
        from weightsmith.formats.torch.optimizer import fresh_optimizer_state
        from weightsmith.tracking.tracker import tracker

        module = materials.session().as_loaded()
        with tracker.separately():
            entries[OPTIMIZER_KEY] = fresh_optimizer_state(envelope.optimizer, module)
    return entries


def _nested(by_place: Mapping[str, Any]) -> dict[str, Any]:
    """`{"a/b": 1}` as `{"a": {"b": 1}}`."""
    tree: dict[str, Any] = {}
    for place, value in by_place.items():
        *parents, leaf = place.split("/")
        level = tree
        for parent in parents:
            level = level.setdefault(parent, {})
        level[leaf] = value
    return tree


def _check_envelope(envelope: Envelope, materials: Materials, path: Path) -> Details:
    """Raise CheckError unless the file has exactly the envelope's entries, with the right values."""
    from weightsmith.checkpoints.find import entry_at
    from weightsmith.checkpoints.open import open_checkpoint
    from weightsmith.checkpoints.plain import to_plain
    from weightsmith.checks.read_back import reading_back
    from weightsmith.tensors.digests import data_digest

    expected = {place: data_digest(value) for place, value in _other_entries(envelope, materials).items()}
    places = [envelope.weights, *expected]
    with reading_back():
        checkpoint = open_checkpoint(path)
        stored_places = _places(checkpoint.tree, outline=_nested(dict.fromkeys(places)))
        unexpected = [place for place in stored_places if place not in places]
        if unexpected:
            raise CheckError(f"read back, its envelope has entries that it shouldn't: {listing(unexpected)}")
        for place, digest in expected.items():
            if data_digest(to_plain(entry_at(checkpoint, place))) != digest:
                raise CheckError(f"read back, the envelope's '{place}' is not what it should be")
    return {"entries": places}


def _places(tree: Any, outline: dict[str, Any] | None) -> list[str]:
    """The places in `tree`, followed only as deep as the outline goes."""
    if outline is None or not isinstance(tree, Mapping):
        return []
    places = []
    for key, value in tree.items():
        inner_places = _places(value, outline.get(key))
        if inner_places:
            places += [f"{key}/{place}" for place in inner_places]
        else:
            places.append(str(key))
    return places
