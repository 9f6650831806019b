"""`source.ties`: giving back the names of a tied tensor that the checkpoint stores under only one."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from weightsmith.errors import WeightsmithError, listing, suggestion
from weightsmith.findings import Finding
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.schema.source import Source
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.select import matching


def apply_ties(weights: Weights, ties: Iterable[Sequence[str]]) -> Weights:
    """The weights with each tie's stored tensor under all the tie's names."""
    for names in ties:
        stored = [name for name in names if name in weights]
        if not stored:
            hint = suggestion(names[0], list(weights)[:2000])
            raise WeightsmithError(f"source.ties: the checkpoint has none of {listing(names)}.{hint}")
        if len({weights[name] for name in stored}) > 1:
            raise WeightsmithError(
                f"source.ties: the checkpoint stores {listing(stored)} as separate tensors, which may "
                "differ. List one of them, with the names that the checkpoint lacks."
            )
        weights = with_names(weights, dict.fromkeys(names, stored[0]))
    return weights


def with_names(weights: Weights, stored_as: Mapping[str, str]) -> Weights:
    """The weights with further names. `stored_as` maps each to the name that its tensor has already."""
    if not stored_as:
        return weights
    return weights.with_tensors({**weights, **{name: weights[stored] for name, stored in stored_as.items()}})


def still_missing(stored_as: Mapping[str, str], weights: Weights, options: ArtifactOptions) -> dict[str, str]:
    """Those of the names whose tensor an artifact's weights have, and that it neither has nor leaves out."""
    wanted = matching(stored_as, options.keep or ["*"]) - matching(stored_as, options.drop)
    return {
        name: stored
        for name, stored in stored_as.items()
        if name in wanted and name not in weights and stored in weights
    }


def tie_findings(source: Source | Literal["model"], stored_as: Mapping[str, str]) -> list[Finding]:
    """A finding if a file lacks any names of a tie. `stored_as` has the name that stands for each."""
    if not stored_as or source == "model":
        return []
    added: dict[str, list[str]] = {}
    for name, stored in stored_as.items():
        added.setdefault(stored, [stored]).append(name)
    ties = ", ".join(f"[{', '.join(names)}]" for names in (*source.ties, *added.values()))
    message = (
        f"The source stores {listing(stored_as, 3)} only as {listing(added, 3)}, and a strict load of the "
        f"file wants every name. Set `source.ties: [{ties}]`."
    )
    return [Finding("tied-name-missing", message)]
