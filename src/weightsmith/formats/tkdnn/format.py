"""`format: tkdnn`: a file for each layer with weights, a dump of each module's output, and an index."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec.structs import replace

from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.base import Details, Format, Uses
from weightsmith.formats.tkdnn.index import read_index
from weightsmith.schema.artifact import CAST_KEYS, ArtifactOptions
from weightsmith.schema.base import doc
from weightsmith.schema.model import ModelSpec
from weightsmith.units import counted

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.formats.tkdnn.network import Network
    from weightsmith.formats.tkdnn.replay import Replay
    from weightsmith.models.runner import Runner


class TkdnnOptions(ArtifactOptions, frozen=True, kw_only=True):
    activations: Annotated[bool, doc("Write debug/: the input and each module's output.")] = True
    conv_bias: Annotated[
        Literal["fold", "separate"], doc("Where the bias of a convolution with a BatchNorm goes.")
    ] = "fold"


class TkdnnFormat(Format[TkdnnOptions]):
    options_type = TkdnnOptions
    is_renamable = True
    viewer = "weightsmith.formats.tkdnn.viewer:TkdnnViewer"
    honours = frozenset(CAST_KEYS)

    # Each saves the next stage a pass over the model or the files, and is let go once used.
    _traced: Network | None = None
    _checked: Replay | None = None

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

    def make_materials(self, root: Path, **rest: Any) -> Materials:
        job = replace(self.job, spec=_at_batch_1(self.job.spec))
        return dataclasses.replace(super().make_materials(root, **rest), job=job)

    def write(self, materials: Materials, path: Path) -> Details:
        import torch

        self._traced = network = self._describe(materials)
        materials.progress("writing")
        network.write(path, materials.threads)
        details: Details = {
            "layers": len({layer.file for layer in network.index.layers}),
            "unused": list(network.index.unused),
            "reads_values": network.peeking,
            "activations": None,
        }
        if self.options.activations:
            # The last bits of activations depend on these, besides torch's version.
            computed = {"threads": self.job.spec.threads, "cpu": torch.backends.cpu.get_cpu_capability()}
            details |= {"activations": "debug", "computed_with": computed}
        return details

    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        from weightsmith.formats.tkdnn.check import check_beside_the_model, check_folder

        network, self._traced = self._traced or self._describe(materials), None
        if materials.has_source_weights:
            results, self._checked = check_beside_the_model(
                path, network, materials.model(), materials.threads
            )
        else:
            results, self._checked = check_folder(path, network, materials.threads)
        if batch := next((each.input_dims[0] for each in network.index.layers if each.input_dims[0] > 1), 0):
            materials.warn(
                "tkdnn-batch",
                f"the index and debug/ are for a batch of {batch}, and tkDNN's Dense aborts above 1. "
                "Make the first axis of the inputs 1, or give it a name such as `batch`.",
            )
        return results

    @contextmanager
    def runner(self, materials: Materials, path: Path, details: Details) -> Iterator[Runner]:
        from weightsmith.formats.runtime.runner import running
        from weightsmith.formats.tkdnn.replay import Replay

        replay, self._checked = self._checked or Replay(path, read_index(path)), None
        with running(materials.model(), lambda: nullcontext(replay)) as run:
            yield run

    def checked_dims(self, details: Details) -> list[str]:
        return []

    def may_freeze(self, details: Details) -> bool:
        return bool(details["reads_values"])

    def explain_mismatch(self, materials: Materials, path: Path, details: Details, inputs: Any) -> str:
        if not details["reads_values"] or self.is_lossy():
            return ""
        modules = listing(f"'{name}'" if name else "the model" for name in details["reads_values"])
        return (
            f"A tkDNN network takes the same steps for every input, and the code of {modules} depends on "
            "the values in its tensors. Export the part before that with `call`."
        )

    def summary(self, details: Details) -> str:
        unused = f", unused: {listing(details['unused'], 2)}" if details["unused"] else ""
        return counted(details["layers"], "layer") + unused

    def _describe(self, materials: Materials) -> Network:
        from weightsmith.formats.tkdnn.network import describe_network
        from weightsmith.formats.tkdnn.trace import trace_model

        model = materials.model()
        example = model.example()
        materials.progress("tracing")
        with materials.module() as module:
            trace = trace_model(model, example.inputs)
            return describe_network(
                trace, module, self.options.conv_bias == "separate", self.options.activations
            )


def _at_batch_1(spec: ModelSpec) -> ModelSpec:
    """tkDNN's Dense counts its inputs with the batch included. A name on another axis too is no batch."""
    shapes = [tensor.shape or () for tensor in spec.tensors.values()]
    batches = {shape[0] for shape in shapes if len(shape) > 1} - {
        axis for shape in shapes for axis in shape[1:]
    }
    is_batch = (name for name, size in spec.dims.items() if name in batches and not isinstance(size, str))
    return replace(spec, dims=spec.dims | dict.fromkeys(is_batch, 1))
