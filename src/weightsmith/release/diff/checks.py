"""Compares an artifact's check results in two releases, and says which changes are for the worse."""

from collections.abc import Iterator, Mapping
from typing import Any

from weightsmith.findings import accepted_failures_in, accepted_warnings_in, notes_in, warnings_in
from weightsmith.inspection.values import Change, change_text, value_changes
from weightsmith.release.overview import finite
from weightsmith.text import figure

# Figures and limits, by the last step of their key.
_WORSE_IF_HIGHER = frozenset({"error", "kl_divergence", "tolerance", "max_drop", "limit"})
_WORSE_IF_LOWER = frozenset(
    {"agreement", "similarity", "cosine", "source", "artifact", "least", "samples", "steps", "tokens"}
)
_LIMITS = frozenset({"tolerance", "max_drop", "limit", "least"})
# An error below this is float32's rounding, which moves with any change of the weights.
_ROUNDING = 1e-6
_FINDING_KEYS = ("warnings", "notes", "accepted")


def check_changes(a: Mapping[str, Any] | None, b: Mapping[str, Any]) -> list[Change]:
    """The changes between two manifests of an artifact, each with a `text` and whether it is `worse`.

    Without `a`, the artifact is new, and only its findings are listed.
    """
    changes = list(_finding_changes(_findings(a or {}), _findings(b)))
    if a is None:
        return changes
    figures_a, figures_b = _figures(a["checks"]), _figures(b["checks"])
    for change in value_changes(figures_a, figures_b):
        changes.append(change | {"worse": _is_worse(change), "text": _describe(change)})
    return changes


def _figures(checks: Mapping[str, Any]) -> dict[str, Any]:
    """What was measured. The figures at the top of a folder of graphs only repeat those of its graphs."""
    figures = {name: result for name, result in checks.items() if name not in _FINDING_KEYS}
    graphs = figures.get("graphs")
    if not isinstance(graphs, dict):
        return figures
    repeated = {
        name for graph in graphs.values() for name, result in graph.items() if figures.get(name) == result
    }
    return {name: result for name, result in figures.items() if name not in repeated}


def _findings(manifest: Mapping[str, Any]) -> dict[tuple[str, str], str]:
    """The message of each finding, by its kind and code."""
    checks = manifest.get("checks", {})
    by_kind = {
        "accepted failure": accepted_failures_in(checks),
        "warning": warnings_in(manifest),
        "note": notes_in(manifest),
    }
    findings = {(kind, each.code): each.message for kind, found in by_kind.items() for each in found}
    return findings | {("accepted warning", code): "" for code in accepted_warnings_in(checks)}


def _finding_changes(a: dict[tuple[str, str], str], b: dict[tuple[str, str], str]) -> Iterator[Change]:
    for kind, code in a | b:
        old, new = a.get((kind, code)), b.get((kind, code))
        change: Change = {"key": [kind, code], "worse": False}
        if new is None:
            yield change | {"a": old, "text": f"{kind} {code} is gone"}
        elif old is None:
            # A warning that the recipe has come to accept, or no longer accepts, is not new.
            was_known = "warning" in kind and any(code == known for _, known in a)
            text = f"new {kind} {code}: {new}".removesuffix(": ")
            yield change | {"b": new, "worse": kind != "note" and not was_known, "text": text}
        elif old != new:
            yield change | {"a": old, "b": new, "text": f"{kind} {code} now says: {new}"}


def _is_worse(change: Change) -> bool:
    name = change["key"][-1]
    if name == "not_run":
        return "b" in change
    if _is_dropped_check(change):
        return True
    old, new = change.get("a"), change.get("b")
    if name == "real":
        return old is True and new is False
    if name == "synthetic":
        return bool(new)
    if name == "tried" and isinstance(old, list) and isinstance(new, list):
        return bool(new[0] > old[0] or new[-1] < old[-1])
    old, new = finite(old), finite(new)
    if old is None:
        return False
    if new is None:
        return name in _LIMITS or name in _WORSE_IF_LOWER
    if name == "error" and new < _ROUNDING:
        return False
    return (name in _WORSE_IF_HIGHER and new > old) or (name in _WORSE_IF_LOWER and new < old)


def _is_dropped_check(change: Change) -> bool:
    return "b" not in change and isinstance(change["a"], dict) and change["key"][-1] != "not_run"


def _describe(change: Change) -> str:
    key = ".".join(map(str, change["key"]))
    name = change["key"][-1]
    old, new = change.get("a"), change.get("b")
    if name == "not_run":
        return "the file is no longer run (check.run: false)" if "b" in change else "the file is run again"
    if _is_dropped_check(change):
        return f"{key}: no longer checked"
    if "a" not in change and isinstance(new, dict):
        return f"{key}: newly checked"
    if name == "real" and old is True and new is False:
        return f"{key}: real samples -> random inputs"
    if name == "synthetic" and new:
        return f"{key}: compared on built-in samples, not the recipe's"
    if name in _LIMITS and old is not None and new is None:
        return f"{key}: {figure(old, 4)} -> no limit"
    if finite(old) is not None and finite(new) is not None and figure(old, 4) != figure(new, 4):
        return f"{key}: {figure(old, 4)} -> {figure(new, 4)}"
    return change_text(change)
