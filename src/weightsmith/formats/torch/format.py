"""`format: torch`: a state dict that plain `torch.load` reads, bare or in an envelope."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.formats.base import Details, Uses
from weightsmith.formats.torch.envelope import Envelope, copied_entries, entries, nested
from weightsmith.formats.weights_format import WeightsFormat
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.schema.base import doc

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.tensors.weights import Weights


class TorchOptions(ArtifactOptions, frozen=True, kw_only=True):
    envelope: Annotated[Envelope | None, doc("A dictionary around the state dict.")] = None


class TorchFormat(WeightsFormat[TorchOptions]):
    options_type = TorchOptions
    suffix = ".pt"
    is_renamable = True
    other_suffixes = (".pth", ".ckpt", ".bin", ".th", ".pth.tar", ".pt.tar")
    keeps_state_dict = True

    def validate(self) -> None:
        super().validate()
        if self.options.envelope and self.options.envelope.copy and self.job.spec.source == "model":
            raise WeightsmithError("envelope.copy needs a checkpoint, and the recipe has `source: model`")

    def uses(self) -> Uses:
        return Uses(model=bool(self.options.envelope and self.options.envelope.optimizer))

    def copied_entries(self) -> Collection[str]:
        return self.options.envelope.copy if self.options.envelope else ()

    def fingerprint(self, materials: Materials) -> dict[str, str]:
        from weightsmith.tensors.digests import data_digest

        copied = copied_entries(self.options.envelope, materials) if self.options.envelope else {}
        return {f"the entry '{place}'": data_digest(value) for place, value in copied.items()}

    def write_weights(self, weights: Weights, materials: Materials, path: Path) -> Details:
        from weightsmith.checkpoints.writers.torch import write_torch

        envelope = self.options.envelope
        tree = nested({envelope.weights: weights} | entries(envelope, materials)) if envelope else weights
        write_torch(path, tree, materials.threads)
        return {}

    def read(self, path: Path) -> Weights:
        """Exactly what was written: our own file needs none of the guesses of `find_weights`."""
        from weightsmith.checkpoints.find import entry_at
        from weightsmith.checkpoints.inert import AttributedDict
        from weightsmith.checkpoints.open import open_checkpoint
        from weightsmith.checkpoints.plain import to_plain
        from weightsmith.tensors.tensor import Tensor
        from weightsmith.tensors.weights import Weights

        envelope = self.options.envelope
        state = entry_at(open_checkpoint(path), envelope.weights if envelope else "")
        if not isinstance(state, dict):
            raise WeightsmithError(f"{path} holds no state dict where one was written")
        tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
        extras = {name: value for name, value in state.items() if name not in tensors}
        metadata = state.attributes.get("_metadata") if isinstance(state, AttributedDict) else None
        return Weights(tensors, to_plain(metadata), to_plain(extras))

    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        results = super().check(materials, path, details)
        if self.options.envelope:
            results["envelope"] = _check_envelope(self.options.envelope, materials, path)
        return results


def _check_envelope(envelope: Envelope, materials: Materials, path: Path) -> Details:
    from weightsmith.checkpoints.find import entry_at
    from weightsmith.checkpoints.open import open_checkpoint
    from weightsmith.checkpoints.plain import to_plain
    from weightsmith.checks.read_back import reading_back
    from weightsmith.tensors.digests import data_digest

    expected = {place: data_digest(value) for place, value in entries(envelope, materials).items()}
    places = [envelope.weights, *expected]
    with reading_back():
        checkpoint = open_checkpoint(path)
        found = _places(checkpoint.tree, nested(dict.fromkeys(places)))
        if strangers := [place for place in found if place not in places]:
            raise CheckError(f"read back, its envelope has entries that it shouldn't: {listing(strangers)}")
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
        places += [f"{key}/{place}" for place in _places(value, outline.get(key))] or [str(key)]
    return places
