"""Finishing a job whose recipe has a `kind`: only the loaded model tells its inputs and outputs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from weightsmith.errors import WeightsmithError
from weightsmith.formats.base import Format
from weightsmith.formats.graphs import graph_formats, is_folder
from weightsmith.models.kinds.base import NoSignatureError
from weightsmith.models.merge_signature import Signature, refuse_misspelled_dims, with_samples, with_signature
from weightsmith.schema.kind import FROM_KIND
from weightsmith.schema.model import GraphSpec, ModelSpec
from weightsmith.schema.signature import artifact_spec

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials

# The file's name, where a folder holds one graph.
ONLY_GRAPH = "model"


def settle(format_: Format[Any], materials: Materials) -> None:
    """Give the format, its parents and the materials their final spec, and validate as planning would."""
    if format_.is_settled:
        return
    session, written = materials.open_session(), format_.job.spec
    try:
        supplied = session.signature()
        base = with_signature(written, supplied)
    except NoSignatureError as error:
        supplied, base = {}, written
        if not (written.inputs or written.graphs or format_.options.inputs):
            if format_.is_graph() or format_.uses().inputs or format_.options.check.bounds_outputs:
                raise
            materials.warn("not-run", f"its outputs were not compared: {error}")
    refuse_misspelled_dims(written, base, supplied)
    _settle_line(format_, base, supplied)
    materials.job = format_.job
    if written.samples and format_.job.spec.runnable and FROM_KIND not in format_.job.spec.data_files:
        raise WeightsmithError(
            "samples: no input of this model takes them. Give real samples under `inputs.NAME.data`."
        )
    format_.validate_artifact()
    for each in graph_formats(format_).values():
        each.validate()


def _settle_line(format_: Format[Any], base: ModelSpec, supplied: Signature) -> None:
    if parent := format_.parent:
        _settle_line(parent, base, supplied)
        # What is made from an export takes the inputs that it was exported with.
        base = base if parent.holds_weights else parent.job.spec
    needs_folder = is_folder(format_)
    spec = artifact_spec(base, format_.options, format_.is_graph(), f"artifacts.{format_.job.name}")
    spec = with_samples(spec, supplied)
    if needs_folder and not spec.graphs:
        graph = GraphSpec(spec.inputs, spec.call, spec.dims, spec.outputs)
        spec = replace(spec, call=None, inputs={}, dims={}, outputs=(), graphs={ONLY_GRAPH: graph})
    if spec.graphs and format_.is_graph() and not (needs_folder or format_.runs_a_program):
        raise WeightsmithError(f"kind {spec.kind_name} gives several graphs, so it must set has_side_files")
    format_.job = replace(format_.job, spec=spec, parent=parent.job if parent else None)
    format_.by_graph.clear()
    format_.is_settled = True
