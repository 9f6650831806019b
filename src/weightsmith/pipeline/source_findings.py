"""Which findings about a checkpoint concern an artifact. checkpoints/search/pitfalls.py finds most."""

from weightsmith.checkpoints.search.pitfalls import state_dict_findings
from weightsmith.findings import Finding
from weightsmith.formats.materials import Parent
from weightsmith.pipeline.artifact import Artifact

# These are about the weights themselves, so they hold for everything that is made from those.
_ABOUT_THE_WEIGHTS = {
    "averaged-model",
    "ema-not-used",
    "empty-tensors",
    "masks-not-applied",
    "nothing-to-fold",
    "raw-and-ema",
    "stray-tensors",
    "untied-head",
    "unused-rename",
}
# These doubt that a model can load the weights. Where the recipe has one, loading it strictly answers that.
_ANSWERED_BY_LOADING = {"averaged-model", "stray-tensors"}


def source_findings(artifact: Artifact) -> list[Finding]:
    """The findings about the source for one artifact."""
    job, materials = artifact.job, artifact.materials
    if materials.parent:
        return _inherited(materials.parent, artifact)
    if not artifact.format.uses().weights or job.spec.source == "model":
        return []
    findings = materials.source().findings(materials.selected())
    return [finding for finding in findings if _applies(finding, artifact)] + _loader_findings(artifact)


def _inherited(parent: Parent, artifact: Artifact) -> list[Finding]:
    """The parent's warnings about the weights, since an artifact may well be released without its parent.

    Those that the parent accepts are left out, and so are those about tensors that this artifact drops.
    """
    warnings = {warning.code: warning for warning in parent.warnings if warning.code in _ABOUT_THE_WEIGHTS}
    materials = artifact.materials
    selects_weights = artifact.format.uses().weights and (materials.options.keep or materials.options.drop)
    if warnings and selects_weights:
        remaining = {finding.code: finding for finding in state_dict_findings(materials.selected())}
        for finding in state_dict_findings(materials.origin()):
            was_inherited = warnings.pop(finding.code, None)
            if was_inherited and finding.code in remaining:
                warnings[finding.code] = remaining[finding.code]
    return list(warnings.values())


def _applies(finding: Finding, artifact: Artifact) -> bool:
    spec = artifact.job.spec
    if finding.code in _ANSWERED_BY_LOADING:
        return not (spec.has_model and artifact.format.can_run() and artifact.format.options.check.run)
    if finding.code == "untied-head" and spec.kind:
        return artifact.materials.kind().may_tie_embeddings()
    return True


def _loader_findings(artifact: Artifact) -> list[Finding]:
    """What the checkpoint's own loader would miss in a weights file."""
    job, format_, materials = artifact.job, artifact.format, artifact.materials
    # A file that the kind writes is checked with that very loader.
    if not format_.holds_weights or format_.uses().kind:
        return []
    source = materials.source()
    findings = source.metadata_findings(job.options.get("metadata") or ())
    # A kind that makes its own pickled modules also makes one for these weights.
    if not (job.spec.kind and materials.kind().native_needs_library):
        findings += source.loader_findings(format_.copied_entries())
    return findings
