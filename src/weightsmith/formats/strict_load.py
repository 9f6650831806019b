"""Whether a weights file has all that its loader needs: the entries that aren't tensors, and tied names.

Where the recipe has a model, loading the file into it is the judge. Otherwise the source's names are.
"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from weightsmith.checkpoints.search.state_dicts import is_module_state
from weightsmith.errors import CheckError, listing
from weightsmith.findings import Finding, refusal
from weightsmith.tensors.weights import Weights
from weightsmith.text import escape_controls
from weightsmith.transforms.ties import still_missing, tie_findings

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials


def check_strict_load(materials: Materials, stored: Weights, has_model: bool, needs_ties: bool) -> None:
    """Report what the `stored` weights lack, and raise CheckError for a failure that isn't accepted.

    `has_model` says that the checks load the recipe's model, and `needs_ties` that the file must also have
    every name that this model ties.
    """
    findings = _entry_findings(materials, stored, has_model)
    if needs_ties:
        findings += _tie_findings(materials, stored)
    for finding in findings:
        materials.report(finding)
    # Whatever went wrong in the checks after this would only be a symptom.
    if failure := refusal(findings, materials.options.check.accept):
        raise CheckError(failure)


def _entry_findings(materials: Materials, stored: Weights, has_model: bool) -> list[Finding]:
    left_out = [name for name in materials.weights().extras if name not in stored.extras]
    if has_model and left_out:
        needed = _missed_by_model(materials, stored, left_out)
    else:
        needed = [name for name in left_out if is_module_state(name)]
    findings = []
    cause = f"Format {materials.job.format} can't hold"
    if needed:
        message = (
            f"{cause} {_listed(needed)}, so a strict load of the file fails, and a lenient one gives another "
            "model. To keep the modules' state, set `format: torch`."
        )
        findings.append(Finding("state-left-out", message))
    if plain := [name for name in left_out if name not in needed and not is_module_state(name)]:
        message = (
            f"{cause} {_listed(plain)}, which the checkpoint stores among its weights. If a loader reads "
            f"that, set `format: torch`. If none does, set {_drop_line(materials, plain)}."
        )
        findings.append(Finding("entries-left-out", message))
    if kept := [name for name in stored.extras if not is_module_state(name)]:
        message = (
            f"The file has {_listed(kept)} among its weights, as the checkpoint does, and a strict "
            f"load_state_dict may refuse that. To leave it out, set {_drop_line(materials, kept)}."
        )
        findings.append(Finding("entries-kept", message))
    return findings


def _listed(names: list[str]) -> str:
    return escape_controls(listing(names))


def _drop_line(materials: Materials, names: list[str]) -> str:
    return f"`drop: {json.dumps([*materials.options.drop, *names])}`"


def _missed_by_model(materials: Materials, stored: Weights, names: list[str]) -> list[str]:
    """Those of the names that a strict load of the weights into the recipe's model reports as missing."""
    from weightsmith.models.loading import load_leniently, without_allowed, without_wrappers

    session = materials.session()
    # A new model, since loading would change the reference.
    with session.with_weights(materials.weights(), prepared=False) as instance, session.loading():
        # m2m stores its tensors under names of its own.
        weights = Weights(materials.weights(), stored.metadata, stored.extras)
        missing, _ = load_leniently(instance.module, weights)
    missed = set(map(without_wrappers, without_allowed(missing, session.spec.load.allow_missing)))
    return [name for name in names if without_wrappers(name) in missed]


def _tie_findings(materials: Materials, stored: Weights) -> list[Finding]:
    from weightsmith.models.loading import without_allowed

    missing = missing_ties(materials, stored)
    names = without_allowed(list(missing), materials.job.spec.load.allow_missing)
    return tie_findings(materials.job.spec.source, {name: missing[name] for name in names})


def missing_ties(materials: Materials, weights: Weights) -> dict[str, str]:
    """The model's names that the source, and so these weights, have only under another name of a tie."""
    from weightsmith.models.loading import missing_tied_names

    # Starting from the source leaves alone the names that a recipe drops.
    missing = missing_tied_names(materials.session().as_loaded(), materials.source().weights)
    return still_missing(missing, weights, materials.options)
