"""Findings: what a build has to tell the user, short of an error.

Every stage reports through `Finding`, from reading the source to the last check. A finding's code decides
its severity, and the severity decides what happens to it:

- A warning is shown, counted in the summary and kept in the manifest and in releases. It fails the build
  under `project.strict`, unless the artifact's `check.accept` lists its code.
- A note is shown and kept in the manifest. It never fails a build.

Warnings about the run, such as a cache that can't be reached, say nothing about the artifact. They are
reported to the job's `Activity` and only shown. They never reach a manifest or `project.strict`.
"""

from collections.abc import Callable, Iterable, Mapping
from enum import StrEnum
from typing import Any

import msgspec

from weightsmith.errors import CheckError, WeightsmithError, nearest


class Severity(StrEnum):
    WARNING = "warning"
    NOTE = "note"


# docs/reference/checks.md explains each code. Any other code, such as a plugin's own, is a warning.
SEVERITIES = {
    # About the source.
    "averaged-checkpoints": Severity.NOTE,
    "averaged-model": Severity.WARNING,
    "can-fold": Severity.NOTE,
    "ema-not-used": Severity.WARNING,
    "empty-tensors": Severity.WARNING,
    "has-adapter": Severity.NOTE,
    "masks-not-applied": Severity.WARNING,
    "metadata-left-out": Severity.WARNING,
    "nothing-to-fold": Severity.WARNING,
    "pickled-module": Severity.WARNING,
    "raw-and-ema": Severity.WARNING,
    "rvc-loader": Severity.WARNING,
    "stray-tensors": Severity.WARNING,
    "swapped-ema": Severity.NOTE,
    "untied-head": Severity.WARNING,
    "unused-rename": Severity.WARNING,
    # About the model.
    "hyperparameters": Severity.WARNING,
    "new-weights": Severity.WARNING,
    # From writing.
    "left-in-float": Severity.WARNING,
    "onnxruntime-only": Severity.WARNING,
    "tkdnn-batch": Severity.WARNING,
    "unfolded-scales": Severity.WARNING,
    # From the checks.
    "constant-output": Severity.WARNING,
    "empty-output": Severity.WARNING,
    "frozen-branch": Severity.WARNING,
    "frozen-size": Severity.WARNING,
    "fused-attention": Severity.WARNING,
    "half-overflow": Severity.WARNING,
    "left-out-output": Severity.WARNING,
    "no-llama-cpp": Severity.WARNING,
    "noise-samples": Severity.WARNING,
    "not-observed": Severity.WARNING,
    "not-run": Severity.WARNING,
    "other-tokens": Severity.WARNING,
    "outlier": Severity.WARNING,
    "stateful-model": Severity.WARNING,
    "unchecked-output": Severity.WARNING,
    "weights-unused": Severity.WARNING,
    # About the run.
    "cache-corrupt": Severity.WARNING,
    "cache-unavailable": Severity.WARNING,
    "downloaded-again": Severity.WARNING,
    "not-checked": Severity.WARNING,
    "untracked-reads": Severity.WARNING,
    "worker-lost": Severity.WARNING,
    "worker-refused": Severity.WARNING,
}


class Finding(msgspec.Struct, frozen=True):
    """One thing that the user should know, under a stable code. The message gives cause and remedy."""

    code: str
    message: str

    @property
    def severity(self) -> Severity:
        return SEVERITIES.get(self.code, Severity.WARNING)

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


# Reports a finding by its code and message, as `Materials.warn` and `Activity.warn` do.
Warn = Callable[[str, str], None]


def first_of_each_code(findings: Iterable[Finding]) -> list[Finding]:
    """A check may report the same thing for many cases. Once is enough."""
    by_code: dict[str, Finding] = {}
    for finding in findings:
        by_code.setdefault(finding.code, finding)
    return list(by_code.values())


def as_check_results(findings: Iterable[Finding], accept: Iterable[str]) -> dict[str, Any]:
    """The keys that hold findings among an artifact's check results: `accepted`, `warnings` and `notes`."""
    accepted: list[str] = []
    listed: dict[Severity, list[Finding]] = {Severity.WARNING: [], Severity.NOTE: []}
    for finding in findings:
        if finding.severity is Severity.WARNING and finding.code in accept:
            accepted.append(finding.code)
        else:
            listed[finding.severity].append(finding)
    results: dict[str, Any] = {}
    if accepted:
        results["accepted"] = {"warnings": list(dict.fromkeys(accepted))}
    if listed[Severity.WARNING]:
        results["warnings"] = msgspec.to_builtins(listed[Severity.WARNING])
    if listed[Severity.NOTE]:
        results["notes"] = msgspec.to_builtins(listed[Severity.NOTE])
    return results


def warnings_in(results: Mapping[str, Any]) -> list[Finding]:
    """The warnings that were not accepted, from an artifact's check results or its manifest."""
    return msgspec.convert(results.get("warnings", ()), list[Finding])


def notes_in(results: Mapping[str, Any]) -> list[Finding]:
    """The notes, from an artifact's check results or its manifest."""
    return msgspec.convert(results.get("notes", ()), list[Finding])


def check_codes(accepted: Iterable[str]) -> None:
    """Refuse a code in `check.accept` that looks like a misspelling of one of ours."""
    for code in accepted:
        if code not in SEVERITIES and (meant := nearest(code, SEVERITIES, cutoff=0.85)):
            raise WeightsmithError(f"check.accept: there is no warning '{code}'. Did you mean '{meant}'?")


def refuse_warnings(results: Mapping[str, Any]) -> None:
    """Raise CheckError if an artifact has warnings that were not accepted, as `project.strict` asks."""
    warnings = warnings_in(results)
    if not warnings:
        return
    codes = ", ".join(dict.fromkeys(warning.code for warning in warnings))
    lines = [
        "under project.strict, a warning fails the build.",
        *(f"  {warning}" for warning in warnings),
        f"  If that is known and wanted, add to the artifact: check: {{accept: [{codes}]}}",
    ]
    raise CheckError("\n".join(lines))
