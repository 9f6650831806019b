"""Which findings about its checkpoint, its parent and its members concern an artifact.

checkpoints/search/pitfalls.py finds most of those about a checkpoint.
"""

from collections.abc import Iterable
from typing import Any

from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.checkpoints.search.pitfalls import state_dict_findings
from weightsmith.errors import listing
from weightsmith.findings import Finding, Severity
from weightsmith.formats.base import Format
from weightsmith.formats.weights_format import WeightsFormat
from weightsmith.pipeline.artifact import Artifact
from weightsmith.transforms.scales import without_scales
from weightsmith.transforms.select import matching
from weightsmith.transforms.ties import still_missing, tie_findings

# These are about the weights or their model, so they hold for everything that is made from those.
_ABOUT_THE_WEIGHTS = {
    "averaged-model",
    "ema-not-used",
    "empty-tensors",
    "entries-left-out",
    "hyperparameters",
    "masks-not-applied",
    "new-weights",
    "nothing-to-fold",
    "pickle-differs",
    "random-values",
    "raw-and-ema",
    "state-left-out",
    "stray-tensors",
    "tied-name-missing",
    "unfolded-scales",
    "unused-rename",
}
# These are about an export. What is made from it has the same graph, and its check may not show it.
_ABOUT_THE_GRAPH = {"frozen-branch", "frozen-size", "fused-attention", "stateful-model"}
# These doubt that a model can load the weights. Where the recipe has one, loading it strictly answers that.
_ANSWERED_BY_LOADING = {"averaged-model", "empty-tensors", "stray-tensors"}


def source_findings(artifact: Artifact) -> list[Finding]:
    """The findings about the source for one artifact."""
    job, materials = artifact.job, artifact.materials
    if materials.parent:
        return _inherited(materials.parent.warnings, Severity.WARNING, artifact) + _header_findings(artifact)
    if not artifact.format.uses().weights or job.spec.source == "model":
        return []
    shipped = materials.selected()
    findings = []
    if artifact.format.layout().is_graph and (ignored := matching(shipped, job.spec.load.allow_unexpected)):
        # A graph has only what the model has loaded.
        shipped = shipped.with_tensors({name: shipped[name] for name in shipped if name not in ignored})
        if problem := without_scales(materials.origin(), shipped):
            findings.append(Finding("unfolded-scales", problem))
    findings += materials.source().findings(shipped, artifact.format.is_held_to_model())
    return [finding for finding in findings if _applies(finding, artifact)] + _loader_findings(artifact)


def inherited_failures(artifact: Artifact, own: Iterable[Finding] = ()) -> list[Finding]:
    """The failures that its members have accepted, and those of its parent that still hold for it.

    The parent's are left out where the artifact's `own` findings have the same failure.
    """
    materials = artifact.materials
    failures = []
    if materials.parent:
        found_again = {finding.code for finding in own if finding.severity is Severity.FAILURE}
        accepted = [each for each in materials.parent.accepted_failures if each.code not in found_again]
        failures += _inherited(accepted, Severity.FAILURE, artifact)
    for name, member in materials.members.items():
        for failure in member.accepted_failures:
            failures.append(Finding(failure.code, f"of '{name}': {failure.message}", Severity.FAILURE))
    return failures


def _inherited(findings: Iterable[Finding], severity: Severity, artifact: Artifact) -> list[Finding]:
    """Those of the parent's findings that hold for this artifact too. It may have dropped the tensors.

    An artifact may well be released without its parent. `severity` is what they count as in the parent.
    """
    codes = _ABOUT_THE_WEIGHTS | _ABOUT_THE_GRAPH
    messages = {finding.code: finding.message for finding in findings if finding.code in codes}
    materials = artifact.materials
    selects_weights = artifact.format.uses().weights and (materials.options.keep or materials.options.drop)
    if messages and selects_weights:
        remaining = {finding.code: finding.message for finding in state_dict_findings(materials.selected())}
        for finding in state_dict_findings(materials.origin()):
            was_inherited = messages.pop(finding.code, None)
            if was_inherited and finding.code in remaining:
                messages[finding.code] = remaining[finding.code]
    return [Finding(code, message, severity) for code, message in messages.items()]


def _applies(finding: Finding, artifact: Artifact) -> bool:
    if finding.code in _ANSWERED_BY_LOADING:
        return not artifact.format.is_held_to_model()
    if finding.code == "untied-head":
        # Only a bare weights file is loaded with a configuration that it doesn't bring.
        return artifact.format.holds_weights and not artifact.format.uses().kind
    return True


def _loader_findings(artifact: Artifact) -> list[Finding]:
    """What the checkpoint's own loader would miss in a weights file."""
    job, format_, materials = artifact.job, artifact.format, artifact.materials
    # A file that the kind writes is checked with that very loader.
    if not format_.holds_weights or format_.uses().kind:
        return []
    source = materials.source()
    findings = _header_findings(artifact)
    # A kind that makes its own pickled modules also makes one for these weights.
    if not (job.spec.kind and materials.kind().native_needs_library):
        findings += source.loader_findings(format_.copied_entries())
    return findings


def _header_findings(artifact: Artifact) -> list[Finding]:
    """Findings for the first weights file in a chain that has no place for the source's header metadata."""
    format_, materials = artifact.format, artifact.materials
    if not format_.holds_weights or format_.uses().kind or _keeps_header(format_):
        return []
    if artifact.job.spec.source == "model" or (format_.parent and not _keeps_header(format_.parent)):
        return []
    source = materials.source()
    entries = source.lasting_metadata
    if materials.parent:
        in_parent = open_checkpoint(materials.parent.path).metadata
        entries = {key: value for key, value in entries.items() if key in in_parent}
    findings = []
    # Where a model is loaded, the checks ask it for its ties.
    relies_on_header = source.stated_ties and not artifact.format.is_held_to_model()
    if relies_on_header and isinstance(format_, WeightsFormat) and format_.needs_tied_names(materials):
        missing = still_missing(source.stated_ties, materials.selected(), materials.options)
        findings += tie_findings(artifact.job.spec.source, missing)
    # Every header says which framework wrote it.
    if lost := [key for key in entries if key != "format" and key not in source.stated_ties]:
        message = (
            f"The source's header metadata is left out: {listing(lost)}. "
            "If a loader needs it, set `format: safetensors`."
        )
        findings.append(Finding("metadata-left-out", message))
    return findings


def _keeps_header(format_: Format[Any]) -> bool:
    return isinstance(format_, WeightsFormat) and format_.keeps_header
