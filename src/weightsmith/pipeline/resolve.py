"""Resolving a job, and validating its options.

A recipe with a `kind` needn't state its inputs and outputs: the kind reads them from the loaded model. So
planning can't finish such a job, and `resolve` does that in the worker, before anything is made from it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from weightsmith.errors import WeightsmithError
from weightsmith.findings import check_codes
from weightsmith.formats.base import Format
from weightsmith.formats.registry import format_of
from weightsmith.formats.runtime.format import GraphFormat, refuse_unsupported_keys
from weightsmith.models.kinds.base import NoSignatureError
from weightsmith.models.merge_signature import (
    ONLY_GRAPH,
    Signature,
    refuse_misspelled_dims,
    split_signature,
    with_further_graphs,
    with_samples,
    with_signature,
)
from weightsmith.pipeline.artifact import graph_formats, is_folder
from weightsmith.schema.artifact import CAST_KEYS
from weightsmith.schema.job import Job
from weightsmith.schema.kind import FROM_KIND
from weightsmith.schema.model import GraphSpec, ModelSpec
from weightsmith.schema.signature import artifact_spec, without_links

if TYPE_CHECKING:
    from weightsmith.formats.materials import JobContext
    from weightsmith.models.session import ModelSession


def validate(format_: Format[Any]) -> None:
    """Raise WeightsmithError if the job's options can't be built. It does no work and reads no file."""
    check_codes(format_.options.check.accept)
    unsupported = tuple(key for key in CAST_KEYS if key not in format_.honours)
    format_.refuse_keys(unsupported, _why_refused(format_))
    if isinstance(format_, GraphFormat):
        refuse_unsupported_keys(format_)
    for graph_format in graph_formats(format_).values():
        graph_format.validate()


def resolve(job: Job, context: JobContext, needs_inputs: bool = False) -> Job:
    """A new job with the signature that the recipe's kind supplies, for it and for its parents.

    That loads the model. A job that has no kind, or that never calls the model, is returned as it is.
    With `needs_inputs` it is resolved all the same, for a caller that uses the model's inputs itself.
    """
    if job.spec.kind is None:
        return job
    format_ = format_of(job)
    if not (needs_inputs or _calls_the_model(format_)):
        return job

    signature: Signature
    try:
        signature, further = _signature_for(format_, context.open_session())
        recipe_spec = with_signature(job.spec, signature)
    except NoSignatureError:
        if _needs_a_signature(format_):
            raise
        signature, further, recipe_spec = {}, {}, job.spec
    refuse_misspelled_dims(job.spec, recipe_spec, signature)

    resolved = _resolved_job(format_, recipe_spec, signature)
    if further:
        resolved = replace(resolved, spec=with_further_graphs(resolved.spec, further))
    if job.spec.samples and resolved.spec.runnable and FROM_KIND not in resolved.spec.data_files:
        raise WeightsmithError(
            "samples: no input of this model takes them. Give real samples under `inputs.NAME.data`."
        )
    validate(format_of(resolved))
    return resolved


def _signature_for(format_: Format[Any], session: ModelSession) -> tuple[Signature, dict[str, GraphSpec]]:
    """The kind's graphs for this artifact, and the further ones that it is checked with."""
    spec = format_.job.spec
    is_written = bool(spec.inputs or spec.graphs)
    if _is_exported(format_) and not (is_written or spec.call):
        session.kind.validate_export(session.reference().module)
    signature, further = split_signature(session.signature())
    if not format_.holds_weights:
        further = {}
    elif is_written:
        further.pop(ONLY_GRAPH, None)
    elif further and not signature:
        signature = further.pop(next(iter(further)))
    if not signature and not further:
        raise NoSignatureError(
            f"kind {spec.kind_name} doesn't know which of this model's inputs and outputs belong in a graph. "
            "Write `inputs` and `outputs` in the recipe."
        )
    return signature, further


def _is_exported(format_: Format[Any]) -> bool:
    """Whether the artifact, or one that it is made from, is a graph that is traced from the model."""
    if format_.layout().is_graph and not format_.runs_a_program:
        return True
    return format_.parent is not None and _is_exported(format_.parent)


def _why_refused(format_: Format[Any]) -> str:
    reason = f"format {format_.job.format} doesn't apply it"
    # A plugin that never set `honours` may apply the key all the same.
    if format_.honours is Format.honours:
        return f"{reason}. If its `write` does, its class must list the key in `honours`"
    return reason


def _is_written_from_inputs(format_: Format[Any]) -> bool:
    return format_.layout().is_graph or format_.uses().inputs


def _calls_the_model(format_: Format[Any]) -> bool:
    """Whether writing or checking the artifact runs the model on the recipe's inputs."""
    if _is_written_from_inputs(format_):
        return True
    if format_.compares_by_itself:
        return format_.options.check.metric is not None
    return format_.can_run() and format_.options.check.run


def _needs_a_signature(format_: Format[Any]) -> bool:
    """Whether the job fails if the kind has none. A weights file can do without: it is only read back."""
    spec, options = format_.job.spec, format_.options
    # An artifact's `inputs` may only remove some of the kind's.
    if spec.inputs or spec.graphs or any(options.inputs.values()):
        return False
    return _is_written_from_inputs(format_) or options.check.bounds_outputs or bool(spec.tolerances)


def _resolved_job(format_: Format[Any], recipe_spec: ModelSpec, signature: Signature) -> Job:
    """The format's job and its parents, each with its own view of the recipe's inputs and outputs."""
    job, is_graph = format_.job, format_.layout().is_graph
    base, parent = recipe_spec, None
    if format_.parent:
        parent = _resolved_job(format_.parent, recipe_spec, signature)
        if not format_.parent.holds_weights:
            # What is made from an export takes the inputs that it was exported with.
            base = parent.spec
    is_base_exported = format_.parent is not None and not format_.parent.holds_weights
    spec = artifact_spec(base, format_.options, is_graph, f"artifacts.{job.name}", is_base_exported)
    spec = with_samples(spec, signature)
    if not job.spec.graphs and isinstance(format_, GraphFormat) and format_.dynamic_key() is not True:
        # At fixed sizes a kind's graphs needn't fit each other: the consumer pads what it hands on.
        spec = without_links(spec)

    if is_folder(format_):
        if not spec.graphs:
            graph = GraphSpec(spec.inputs, spec.call, spec.dims, spec.outputs)
            spec = replace(spec, call=None, inputs={}, dims={}, outputs=(), graphs={ONLY_GRAPH: graph})
    elif spec.graphs and is_graph and not format_.runs_a_program:
        raise WeightsmithError(
            f"kind {spec.kind_name} gives several graphs, so the kind's class must set has_side_files"
        )
    return replace(job, spec=spec, parent=parent)
