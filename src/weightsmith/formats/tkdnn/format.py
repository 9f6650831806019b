"""`format: tkdnn`: a file for each layer with weights, a dump of each module's output, and an index."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec.structs import replace

from weightsmith.checks.plan import CheckPlan
from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.base import Details, Format, Uses
from weightsmith.formats.tkdnn.index import Index, read_index
from weightsmith.schema.artifact import CAST_KEYS, ArtifactOptions
from weightsmith.schema.base import doc
from weightsmith.schema.job import Job
from weightsmith.schema.model import ModelSpec
from weightsmith.text import counted

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.formats.tkdnn.network import Network
    from weightsmith.formats.tkdnn.replay import Replay
    from weightsmith.models.inputs import Tensors
    from weightsmith.models.runner import ModelRunner, Runner


class TkdnnOptions(ArtifactOptions, frozen=True, kw_only=True):
    """The keys of `format: tkdnn`."""

    activations: Annotated[bool, doc("Write debug/: the input and each module's output.")] = True
    conv_bias: Annotated[
        Literal["fold", "separate"], doc("Where the bias of a convolution with a BatchNorm goes.")
    ] = "fold"


class TkdnnFormat(Format[TkdnnOptions]):
    """Traces the model once, and checks the files by running the network from them alone."""

    options_type = TkdnnOptions
    is_renamable = True
    # Named as text, since the viewer imports NumPy and planning must not.
    viewer = "weightsmith.formats.tkdnn.viewer:TkdnnViewer"
    honours = frozenset(CAST_KEYS)

    # What `write` keeps for `check`, and `check` for `runner`. Each is released once it has been used.
    _traced: Network | None = None
    _checked: Replay | None = None

    def __init__(self, job: Job, parent: Format[Any] | None) -> None:
        super().__init__(replace(job, spec=_at_batch_1(job.spec)), parent)

    def validate(self) -> None:
        reason = "tkDNN's files are always float32"
        self.refuse_keys(("keep_dtype", "on_overflow"), reason)
        if self.options.dtype != "float32":
            self.refuse_keys(("dtype",), f"{reason}, and the engine converts them itself")
        for name, spec in self.job.spec.tensors.items():
            if "float" in spec.dtype and spec.dtype != "float32":
                raise WeightsmithError(f"the input '{name}' is {spec.dtype}, and tkDNN takes float32")

    def uses(self) -> Uses:
        return Uses(model=True, inputs=True)

    def write(self, materials: Materials, path: Path) -> Details:
        import torch

        network = self._trace_network(materials)
        self._traced = network
        materials.progress("writing")
        network.write(path, materials.threads)
        details: Details = {
            "layers": len({layer.file for layer in network.index.layers}),
            "unused": list(network.index.unused),
            "reads_values": network.value_readers,
            "activations": None,
        }
        if self.options.activations:
            # The last bits of activations depend on these, besides torch's version.
            machine = {"threads": self.job.spec.threads, "cpu": torch.backends.cpu.get_cpu_capability()}
            details |= {"activations": "debug", "computed_with": machine}
        return details

    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        from weightsmith.formats.tkdnn.check import check_beside_the_model, check_folder

        network = self._traced or self._trace_network(materials)
        self._traced = None
        if materials.has_source_weights and not _cut_inputs(network.index, materials.model()):
            results, self._checked = check_beside_the_model(
                path, network, materials.model(), materials.threads
            )
        else:
            results, self._checked = check_folder(path, network, materials.threads)
        batches = [layer.input_dims[0] for layer in network.index.layers if layer.input_dims[0] > 1]
        if batches:
            materials.warn(
                "tkdnn-batch",
                f"a layer gets a batch of {batches[0]}, and tkDNN's Dense aborts above 1. The model can't be "
                "run on one sample at a time, or makes a batch of its own. Give the inputs a first axis of "
                "1, or export the part that takes one sample with `call`.",
            )
        return results

    @contextmanager
    def runner(self, materials: Materials, path: Path, details: Details) -> Iterator[Runner]:
        from weightsmith.checks.metric import in_batches
        from weightsmith.formats.runtime.runner import running
        from weightsmith.formats.tkdnn.replay import Replay

        model = materials.model()
        index = read_index(path)
        replay: Runner = self._checked or Replay(path, index)
        self._checked = None
        if cut := _cut_inputs(index, model):
            replay = in_batches(replay, model.run, dict.fromkeys(cut, 1))
        with running(model, lambda: nullcontext(replay)) as run:
            yield run

    def check_plan(self, materials: Materials, path: Path, details: Details) -> CheckPlan:
        return dataclasses.replace(
            super().check_plan(materials, path, details),
            dynamic_dims=(),
            may_freeze=bool(details["reads_values"]),
            explain_mismatch=lambda inputs: self._explain_mismatch(details),
        )

    def summary(self, details: Details) -> str:
        summary = counted(details["layers"], "layer")
        if details["unused"]:
            summary += f", unused: {listing(details['unused'], 2)}"
        return summary

    def _explain_mismatch(self, details: Details) -> str:
        if not details["reads_values"] or self.is_lossy():
            return ""
        modules = listing(map(_module_title, details["reads_values"]))
        return (
            f"A tkDNN network takes the same steps for every input, and the code of {modules} depends on "
            "the values in its tensors. Export the part before that with `call`."
        )

    def _trace_network(self, materials: Materials) -> Network:
        from weightsmith.formats.tkdnn.network import describe_network
        from weightsmith.formats.tkdnn.trace import trace_model

        inputs = _one_sample(materials.model())
        materials.progress("tracing")
        with materials.artifact_model() as model:
            trace = trace_model(model, inputs)
            separate_bias = self.options.conv_bias == "separate"
            return describe_network(trace, model.module, separate_bias, self.options.activations)


def _module_title(name: str) -> str:
    if not name:
        return "the model"
    return f"'{name}'"


def _one_sample(model: ModelRunner) -> Tensors:
    """The example's inputs, cut to their first sample if the model treats each sample by itself."""
    from weightsmith.checks.metric import in_batches

    inputs = model.example().inputs
    sizes = {name: len(tensor) for name, tensor in inputs.items() if tensor.ndim > 1}
    batch = next(iter(sizes.values()), 1)
    if batch == 1:
        return inputs
    batched = [name for name, size in sizes.items() if size == batch]
    try:
        in_batches(model.run, model.run, dict.fromkeys(batched, 1))(inputs)
    except WeightsmithError:
        # That axis is no batch, or the model needs all of it.
        return inputs
    return inputs | {name: inputs[name][:1] for name in batched}


def _cut_inputs(index: Index, model: ModelRunner) -> list[str]:
    """The inputs of which the network takes one sample, where the recipe has several."""
    example = model.example().inputs
    return [port.name for port in index.inputs if port.shape != example[port.name].shape]


def _at_batch_1(spec: ModelSpec) -> ModelSpec:
    """The spec with its batch dimensions at 1, since tkDNN's Dense counts the batch among its inputs.

    A batch dimension is one that is only ever an input's first axis, and is not an expression.
    """
    shapes = [tensor.shape or () for tensor in spec.tensors.values()]
    first_axes = {shape[0] for shape in shapes if len(shape) > 1}
    other_axes = {axis for shape in shapes for axis in shape[1:]}
    dims = dict(spec.dims)
    for name, size in spec.dims.items():
        if name in first_axes - other_axes and not isinstance(size, str):
            dims[name] = 1
    return replace(spec, dims=dims)
