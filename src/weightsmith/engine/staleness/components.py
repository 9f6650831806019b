"""The facts of each component by itself, so that a build keeps the parts of those that haven't changed."""

from collections.abc import Mapping

from weightsmith.checkpoints.components import of_component
from weightsmith.engine.entry import Entry
from weightsmith.engine.inputs import JobInputs
from weightsmith.engine.records import Record
from weightsmith.formats.parts import Part
from weightsmith.models.kinds.components import ComponentKind
from weightsmith.pipeline.artifact import has_components
from weightsmith.storage.digests import digest_json
from weightsmith.tensors.digests import tensor_digests, weights_digest
from weightsmith.tensors.weights import Weights
from weightsmith.tracking.facts import Facts


def component_keys(inputs: JobInputs, declared: Facts) -> dict[str, str]:
    """A digest of all that decides each component's bytes. `declared` are the job's facts without tensors.

    It is empty where one component can change the others.
    """
    plan = inputs.plan
    job = plan.job
    if (
        not has_components(job)
        or job.options["prune"]
        or job.spec.prepare
        or job.spec.model
        or job.spec.links
    ):
        return {}
    kind = inputs.kind()
    assert isinstance(kind, ComponentKind)
    materials = inputs.artifact.materials
    weights = []
    if plan.streams_source:
        weights.append(materials.selected())
    if plan.loads_source and plan.uses_model and plan.uses_inputs:
        weights.append(materials.source().weights)

    common = dict(declared)
    if inputs.artifact.format.is_renamable:
        del common["option:file"]
    parent = inputs.needed.parent_record
    if parent and parent.entry.parts:
        del common["parent:"]
    files = {name: common.pop(f"other:{name}", None) for name in inputs.kind_files()}

    keys = {}
    for name in kind.components():
        own_files = [
            each for each in files.items() if each[0].startswith(f"{name}/") or each[0] in kind.shared_files
        ]
        tensors = [_tensors_digest(each, name, inputs.threads) for each in weights]
        keys[name] = digest_json([sorted(common.items()), own_files, tensors, _of_parent(parent, name)])
    return keys


def digests_of(entry: Entry, folder: str, parts: Mapping[str, Part]) -> dict[str, str | None]:
    """The digest of each of these parts' files, by its path. `folder` is the artifact's."""
    digests = {file.path: file.blake3 for file in entry.files}
    paths = (f"{folder}/{file}" for part in parts.values() for file in part.files)
    return {path: digests.get(path) for path in paths}


def _tensors_digest(weights: Weights, component: str, threads: int) -> str:
    own = Weights(of_component(weights, component))
    return weights_digest(own, tensor_digests(own, threads))


def _of_parent(parent: Record | None, component: str) -> list[object]:
    """What the parent has of this component: the digests of its files, and its details."""
    if parent is None:
        return []
    found: list[object] = []
    for name, part in parent.entry.parts.items():
        if part.component == component:
            files = [
                each
                for each in parent.entry.files
                if each.path.endswith(tuple(f"/{file}" for file in part.files))
            ]
            found.append([name, part.files, [file.blake3 for file in files], part.details])
    return found
