"""An artifact's check results in a few words each, for the build's line, `tune`, the report and the card."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from weightsmith.findings import accepted_failures_in, accepted_warnings_in
from weightsmith.schema.dims import describe_limits
from weightsmith.text import counted, figure, percent


class Gate(NamedTuple):
    """How the result of one gate is shown."""

    title: str
    # The keys of what it has measured: one figure, or the source's and the artifact's.
    keys: tuple[str, ...]
    as_text: Callable[[float], str]

    def measured(self, result: Mapping[str, Any]) -> str:
        return " → ".join(self.as_text(result[key]) for key in self.keys)


def _similarity(value: float) -> str:
    """A cosine similarity to four places. Nothing is rounded to 1."""
    if value < 1:
        value = min(value, 0.9999)
    return f"{round(value, 4):g}"


# By their names among an artifact's checks.
GATES = {
    "top1": Gate("top-1", ("agreement",), percent),
    "cosine": Gate("cosine", ("similarity",), _similarity),
    "accuracy": Gate("accuracy", ("source", "artifact"), percent),
    "metric": Gate("metric", ("source", "artifact"), partial(figure, digits=4)),
}


def gate_phrases(checks: Mapping[str, Any]) -> list[str]:
    """What each gate has measured, such as `top-1 99.2%`."""
    phrases = [
        f"{gate.title} {gate.measured(checks[name])}" for name, gate in GATES.items() if checks.get(name)
    ]
    # A lossy embedder's similarity is measured without a gate too.
    similarity = checks.get("outputs", {}).get("cosine")
    if similarity is not None:
        phrases.append(f"cosine {_similarity(similarity)}")
    return phrases


def run_phrases(outputs: Mapping[str, Any]) -> list[str]:
    """What the outputs were compared on, and how: `8 real samples`, `32 steps`, `computed in float16`."""
    phrases = []
    if "samples" in outputs:
        phrases.append(counted(outputs["samples"], _sample_noun(outputs)))
    if "steps" in outputs:
        phrases.append(counted(outputs["steps"], "step"))
    if "computed_in" in outputs:
        phrases.append(f"computed in {outputs['computed_in']}")
    return phrases


def failure_phrases(checks: Mapping[str, Any]) -> list[str]:
    """A phrase for each code of a failure that was accepted."""
    codes = dict.fromkeys(failure.code for failure in accepted_failures_in(checks))
    return [f"accepted failure {code}" for code in codes]


def accepted_warning_phrases(checks: Mapping[str, Any]) -> list[str]:
    return [f"accepted {code}" for code in accepted_warnings_in(checks)]


def range_phrases(checks: Mapping[str, Any]) -> list[str]:
    """Each range of sizes that the recipe declares, once, such as `time up to 3000`."""
    phrases = []
    for axes in sizes_by_graph(checks).values():
        for dim, sizes in axes.items():
            if limits := describe_limits(sizes):
                phrases.append(f"{dim} {limits}")
    return list(dict.fromkeys(phrases))


def sizes_by_graph(checks: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """For each graph, its dynamic axes' limits and the sizes that were `tried`. An only graph is named ''."""
    graphs = checks.get("graphs") or {"": checks}
    return {name: dict(figures.get("outputs", {}).get("sizes", {})) for name, figures in graphs.items()}


def _sample_noun(outputs: Mapping[str, Any]) -> str:
    if outputs.get("synthetic"):
        return "built-in sample"
    if outputs.get("real"):
        return "real sample"
    return "noise sample"
