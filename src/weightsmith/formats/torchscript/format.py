"""`format: torchscript`: the archive that `torch.jit.load` and libtorch open."""

from __future__ import annotations

import hashlib
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from weightsmith.errors import WeightsmithError
from weightsmith.formats.base import Details
from weightsmith.formats.runtime.files import SIGNATURE_FILE, read_signature, write_signature
from weightsmith.formats.runtime.format import Loaded, RuntimeFormat, RuntimeOptions
from weightsmith.formats.viewer import Contents, Viewer, zip_folder
from weightsmith.schema.base import doc
from weightsmith.toolchains.toolchain import Toolchain

if TYPE_CHECKING:
    from weightsmith.models.graph import Graph


class TorchScriptOptions(RuntimeOptions, frozen=True, kw_only=True):
    """The keys of `format: torchscript`."""

    method: Annotated[
        Literal["trace", "script"], doc("Record one call, or compile the code with its branches and loops.")
    ] = "trace"
    freeze: Annotated[bool, doc("Turn the weights into constants of one inlined graph.")] = False


class TorchScriptViewer(Viewer):
    """Shows the TorchScript files that have our signature file. Any other is read as a checkpoint."""

    title = "a TorchScript module"

    def recognizes(self, path: Path) -> bool:
        return zip_folder(path, "constants.pkl", f"extra/{SIGNATURE_FILE}") is not None

    def contents(self, path: Path) -> Contents:
        from weightsmith.checkpoints.find import find_weights
        from weightsmith.checkpoints.open import open_checkpoint

        folder = zip_folder(path, "constants.pkl") or ""
        with zipfile.ZipFile(path) as archive:
            properties: dict[str, Any] = {**read_signature(archive.read(f"{folder}extra/{SIGNATURE_FILE}"))}
            members = {member.filename.removeprefix(folder): member for member in archive.infolist()}
            constant_sizes = _sizes_under("constants/", members)
            weight_sizes = _sizes_under("data/", members)
            if constant_sizes:
                properties["constants"] = {"tensors": len(constant_sizes), "bytes": sum(constant_sizes)}
            try:
                _, weights = find_weights(open_checkpoint(path), "/")
            except WeightsmithError:
                if weight_sizes:
                    raise
                # The module is frozen, or has no weights.
                return Contents(properties)
            structure = hashlib.sha256()
            for name, member in members.items():
                if not name.startswith(("data/", ".data/")):
                    structure.update(name.encode() + archive.read(member))
        if sum(weight_sizes) != weights.nbytes:
            # A scripted module may hold tensors besides its weights, and then only the same bytes are equal.
            return Contents(properties, weights)
        return Contents(properties, weights, structure.hexdigest())

    def steps(self, options: Mapping[str, Any], details: Mapping[str, Any]) -> list[str]:
        return _steps(options.get("method"), bool(options.get("freeze") or details.get("frozen")))


class TorchScriptFormat(RuntimeFormat[TorchScriptOptions]):
    """A traced or scripted module, with the names of its inputs and outputs in an extra file."""

    options_type = TorchScriptOptions
    suffix = ".torchscript"
    is_renamable = True
    viewer = TorchScriptViewer
    honours = frozenset({"dynamic", "dtype", "keep_dtype", "on_overflow"})

    @property
    def is_frozen(self) -> bool:
        """A cast of the weights on loading wouldn't fit the casts in a 16-bit graph. It spares constants."""
        is_16_bit = self.options.dtype in ("float16", "bfloat16")
        return self.options.freeze or (is_16_bit and self.is_cast_on_loading)

    def validate(self) -> None:
        super().validate()
        mixes_dtypes = self.options.keep_dtype or self.options.on_overflow == "keep"
        if self.options.method == "script" and mixes_dtypes:
            raise WeightsmithError(
                "`method: script` compiles the code as it is, so it can't keep some tensors in another type. "
                "Use `method: trace`, `on_overflow: clamp` or `dtype: bfloat16`."
            )

    def export(self, graph: Graph, path: Path, tools: Toolchain) -> Details:
        import torch

        from weightsmith.formats.runtime.capture import traced
        from weightsmith.formats.torchscript.export import save, script, without_unused_weights
        from weightsmith.models.graph import call_source

        extra_files = self.kind_files(self.materials)
        graph, details = self.cast(graph)
        if self.options.method == "script":
            module = script(graph, call_source(self.materials.model()), self.options.dtype)
        else:
            module = traced(graph)
        if self.is_frozen:
            details = details | {"frozen": True}
            # Folding BatchNorm takes square roots, whose last bit depends on the CPU.
            module = torch.jit.freeze(module, optimize_numerics=False)
        signature = write_signature(graph.inputs, graph.outputs, graph.size_ranges)
        with without_unused_weights(module):
            save(module, path, {SIGNATURE_FILE: signature} | extra_files)
        return details

    def kind_files_prefix(self, path: Path) -> str:
        return f"{zip_folder(path, 'constants.pkl')}extra/"

    @contextmanager
    def load(self, path: Path, tools: Toolchain) -> Iterator[Loaded]:
        import torch

        module = torch.jit.load(path)  # type: ignore[no-untyped-call]
        yield lambda inputs: module(*inputs.values())

    def keeps_noise(self, operator: str) -> bool:
        return True

    def keeps_control_flow(self) -> bool:
        return self.options.method == "script"

    def summary(self, details: Details) -> str:
        notes = [*_steps(self.options.method, self.is_frozen), super().summary(details)]
        return ", ".join(filter(None, notes))


def _steps(method: str | None, is_frozen: bool) -> list[str]:
    """How the module was made, in a word for each step."""
    step = "scripted" if method == "script" else "traced"
    if is_frozen:
        return [step, "frozen"]
    return [step]


def _sizes_under(folder: str, members: Mapping[str, zipfile.ZipInfo]) -> list[int]:
    return [member.file_size for name, member in members.items() if name.startswith(folder)]
