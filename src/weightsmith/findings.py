"""Findings: what a build has to tell the user about an artifact that could be written.

Every stage reports through `Finding`, from reading the source to the last check. A finding's code decides
its severity, and the severity decides what happens to it:

- A failure says that the artifact is wrong, or likely wrong. It fails the build, unless the artifact's
  `check.accept` lists its code.
- A warning says that something is not proved. It is shown, counted in the summary and kept in the manifest
  and in releases. It fails the build under `project.strict`, unless `check.accept` lists its code.
- A note is information. It is shown and kept in the manifest, and never fails a build.

Warnings about the run, such as a cache that can't be reached, say nothing about the artifact. They are
reported to the job's `Activity` and only shown. They never reach a manifest or `project.strict`.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from enum import StrEnum
from typing import Any

import msgspec

from weightsmith.errors import CheckError, WeightsmithError, nearest


class Severity(StrEnum):
    FAILURE = "failure"
    WARNING = "warning"
    NOTE = "note"


# docs/reference/checks.md explains each code. Any other code, such as a plugin's own, is a warning.
SEVERITIES = {
    # About the source.
    "averaged-checkpoints": Severity.NOTE,
    "averaged-model": Severity.WARNING,
    "can-fold": Severity.NOTE,
    "ema-not-used": Severity.WARNING,
    "empty-tensors": Severity.FAILURE,
    "has-adapter": Severity.NOTE,
    "masks-not-applied": Severity.FAILURE,
    "metadata-left-out": Severity.WARNING,
    "nothing-to-fold": Severity.WARNING,
    "pickled-module": Severity.NOTE,
    "raw-and-ema": Severity.WARNING,
    "rvc-loader": Severity.WARNING,
    "stray-tensors": Severity.WARNING,
    "swapped-ema": Severity.NOTE,
    "untied-head": Severity.FAILURE,
    "unused-rename": Severity.WARNING,
    "unused-tensors": Severity.NOTE,
    # About the model.
    "hyperparameters": Severity.FAILURE,
    "merge-unchecked": Severity.FAILURE,
    "new-weights": Severity.FAILURE,
    "own-reference": Severity.NOTE,
    "pickle-differs": Severity.FAILURE,
    "random-values": Severity.FAILURE,
    "source-differs": Severity.FAILURE,
    # From writing.
    "kept-in-float32": Severity.NOTE,
    "left-in-float": Severity.NOTE,
    "left-out-component": Severity.NOTE,
    "onnxruntime-only": Severity.NOTE,
    "tkdnn-batch": Severity.FAILURE,
    "unfolded-scales": Severity.FAILURE,
    # From the checks.
    "constant-output": Severity.WARNING,
    "empty-output": Severity.WARNING,
    "entries-kept": Severity.NOTE,
    "entries-left-out": Severity.WARNING,
    "frozen-branch": Severity.FAILURE,
    "frozen-size": Severity.FAILURE,
    "fused-attention": Severity.FAILURE,
    "half-overflow": Severity.FAILURE,
    "left-out-output": Severity.NOTE,
    "narrower-range": Severity.NOTE,
    "no-llama-cpp": Severity.WARNING,
    "noise-samples": Severity.WARNING,
    "not-observed": Severity.WARNING,
    "not-run": Severity.WARNING,
    "other-tokens": Severity.FAILURE,
    "outlier": Severity.FAILURE,
    "state-left-out": Severity.FAILURE,
    "stateful-model": Severity.FAILURE,
    "tied-name-missing": Severity.FAILURE,
    "token-spaces": Severity.FAILURE,
    "unchecked-output": Severity.WARNING,
    "untried-size": Severity.WARNING,
    "weak-gate": Severity.WARNING,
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


class Finding(msgspec.Struct, frozen=True, omit_defaults=True):
    """One thing that the user should know, under a stable code. The message gives cause and remedy."""

    code: str
    message: str
    # Replaces the code's usual severity, where a check knows more or less than it usually does.
    counts_as: Severity | None = None

    @property
    def severity(self) -> Severity:
        return self.counts_as or SEVERITIES.get(self.code, Severity.WARNING)

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


# Reports a finding by its code and message, as `Materials.warn` and `Activity.warn` do.
Warn = Callable[[str, str], None]


def first_of_each_code(findings: Iterable[Finding]) -> list[Finding]:
    """A check may report the same thing for many cases. Once is enough, but a failure is never left out."""
    by_code: dict[str, Finding] = {}
    for finding in findings:
        first = by_code.setdefault(finding.code, finding)
        if finding.severity is Severity.FAILURE and first.severity is not Severity.FAILURE:
            by_code[finding.code] = finding
    return list(by_code.values())


def unaccepted_failures(findings: Iterable[Finding], accept: Collection[str]) -> list[Finding]:
    return [each for each in findings if each.severity is Severity.FAILURE and each.code not in accept]


def refusal(findings: Iterable[Finding], accept: Collection[str]) -> str | None:
    """Why these findings keep an artifact from being published. None if they don't."""
    failures = unaccepted_failures(findings, accept)
    if not failures:
        return None
    lines = [
        *map(str, failures),
        f"To publish it anyway, add to the artifact: {_accept_line(failures, accept)}",
    ]
    return "\n  ".join(lines)


def as_check_results(findings: Iterable[Finding], accept: Collection[str]) -> dict[str, Any]:
    """The keys that hold findings among the results of an artifact that passes.

    They are `warnings`, `notes`, and `accepted`, which has the codes of warnings and the whole failures.
    """
    results: dict[str, Any] = {}
    for finding in findings:
        stored = {"code": finding.code, "message": finding.message}
        if finding.severity is Severity.NOTE:
            results.setdefault("notes", []).append(stored)
        elif finding.severity is Severity.FAILURE:
            results.setdefault("accepted", {}).setdefault("failures", []).append(stored)
        elif finding.code in accept:
            codes = results.setdefault("accepted", {}).setdefault("warnings", [])
            if finding.code not in codes:
                codes.append(finding.code)
        else:
            results.setdefault("warnings", []).append(stored)
    return results


def accepted_failures_in(results: Mapping[str, Any]) -> list[Finding]:
    """The failures that `check.accept` has let through, from an artifact's check results."""
    return msgspec.convert(results.get("accepted", {}).get("failures", ()), list[Finding])


def accepted_warnings_in(results: Mapping[str, Any]) -> list[str]:
    """The codes of the warnings that `check.accept` lists, from an artifact's check results."""
    return list(results.get("accepted", {}).get("warnings", ()))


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
            raise WeightsmithError(f"check.accept: there is no finding '{code}'. Did you mean '{meant}'?")


def refuse_warnings(results: Mapping[str, Any]) -> None:
    """Raise CheckError if an artifact has warnings that were not accepted, as `project.strict` asks."""
    warnings = warnings_in(results)
    if not warnings:
        return
    lines = [
        "under project.strict, a warning fails the build.",
        *map(str, warnings),
        f"If that is known and wanted, add to the artifact: {_accept_line(warnings)}",
    ]
    raise CheckError("\n  ".join(lines))


def _accept_line(findings: Iterable[Finding], accepted: Iterable[str] = ()) -> str:
    codes = dict.fromkeys([*accepted, *(finding.code for finding in findings)])
    return f"check: {{accept: [{', '.join(codes)}]}}"
