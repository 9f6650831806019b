"""Warnings: each says that a check could not vouch for something. Nothing here imports torch."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from weightsmith.errors import CheckError, WeightsmithError, nearest

# Takes a stable code, and a line with the cause and the remedy.
Warn = Callable[[str, str], None]

# docs/reference/checks.md explains each. Other packages' formats may have codes of their own.
CODES = (
    "constant-output",
    "empty-output",
    "frozen-branch",
    "frozen-size",
    "fused-attention",
    "half-overflow",
    "hyperparameters",
    "left-in-float",
    "left-out-output",
    "new-weights",
    "no-llama-cpp",
    "noise-samples",
    "not-run",
    "onnxruntime-only",
    "other-tokens",
    "outlier",
    "stateful-model",
    "tkdnn-batch",
    "unchecked-output",
    "unfolded-scales",
    "weights-unused",
)


def warnings_in(checks: Mapping[str, Any]) -> list[dict[str, str]]:
    """The `code` and `message` of each that is not accepted. They travel with the checks' results."""
    return list(checks.get("warnings", ()))


def describe(warning: Mapping[str, str]) -> str:
    return f"{warning['code']}: {warning['message']}"


def check_codes(accepted: Iterable[str]) -> None:
    for code in accepted:
        if code not in CODES and (meant := nearest(code, CODES, cutoff=0.85)):
            raise WeightsmithError(f"check.accept: there is no warning '{code}'. Did you mean '{meant}'?")


def refuse_warnings(checks: Mapping[str, Any]) -> None:
    """For `project.strict`."""
    if warnings := warnings_in(checks):
        codes = ", ".join(warning["code"] for warning in warnings)
        lines = [
            "under project.strict, a warning fails the build.",
            *(f"  {describe(warning)}" for warning in warnings),
            f"  If that is known and wanted, add to the artifact: check: {{accept: [{codes}]}}",
        ]
        raise CheckError("\n".join(lines))
