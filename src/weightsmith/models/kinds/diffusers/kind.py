"""`kind: diffusers`: its options, and the way to its files, loaders and graphs.

The libraries are imported only to do work.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from weightsmith.checkpoints.components import INDEX, components_of, of_component
from weightsmith.errors import WeightsmithError, listing
from weightsmith.models.kinds.base import NativeStorage, NoSignatureError, Opened, Recognized
from weightsmith.models.kinds.components import WHOLE, ComponentKind, GraphRunners
from weightsmith.models.kinds.diffusers import files
from weightsmith.models.kinds.diffusers.lora import LoraKind
from weightsmith.models.kinds.side_files import convert_card
from weightsmith.models.kinds.transformers.files import main_dtype
from weightsmith.schema.base import doc
from weightsmith.schema.kind import FROM_KIND, KindOptions
from weightsmith.schema.model import GraphSpec, Input, ModelSpec
from weightsmith.storage.libraries import library_version
from weightsmith.tracking.hooks.origins import busy

if TYPE_CHECKING:
    import torch
    from torch import nn

    from weightsmith.checkpoints.checkpoint import Checkpoint
    from weightsmith.models.inputs import Tensors
    from weightsmith.models.kinds.base import Batches
    from weightsmith.models.kinds.diffusers.loading import PipelineLoader
    from weightsmith.models.kinds.diffusers.single_file import Outline
    from weightsmith.tensors.tensor import Tensor
    from weightsmith.tensors.weights import Weights
    from weightsmith.transforms.conversion import Converted

# The `call` of the whole run.
_GENERATE = "generate"
# What the names start with in a single file: those of the denoiser, and of the autoencoder.
_ORIGINAL_DENOISER = "model.diffusion_model."
_ORIGINAL_AUTOENCODERS = ("first_stage_model.", "vae.")


class DiffusersOptions(KindOptions, frozen=True, kw_only=True):
    """The keys of `kind: {name: diffusers}`."""

    arguments: Annotated[dict[str, Any], doc("For the pipeline's call in the check, such as height.")] = {}  # noqa: RUF012


class DiffusersKind(LoraKind[DiffusersOptions], ComponentKind[DiffusersOptions]):
    """A diffusers pipeline. Its native artifact is a folder that `from_pretrained` opens."""

    options_type = DiffusersOptions
    libraries = ("diffusers", "transformers", "tokenizers", "accelerate", "pillow")
    shared_files = (INDEX,)
    entry_methods = ("forward", "encode", "decode")

    @classmethod
    def recognize(cls, folder: Path | None, checkpoint: Checkpoint) -> Recognized | None:
        outline = _original_tensors(checkpoint)
        is_whole_folder = bool(checkpoint.components) or checkpoint.path.name.startswith(
            "diffusion_pytorch_model."
        )
        source = _without_averages(checkpoint) if outline else {}
        artifacts: dict[str, dict[str, Any]] = {"half": {"format": "native", "dtype": "float16"}}
        if folder and (folder / INDEX).is_file() and (outline or is_whole_folder):
            configs = [folder / INDEX, *folder.glob("*config.json"), *folder.glob("*/*config.json")]
            found = files.PipelineFiles({file.relative_to(folder).as_posix(): file for file in configs})
            if obstacle := found.export_obstacle():
                return Recognized(
                    source=source, artifacts=artifacts, lines=(f"  # onnx is left out: {obstacle}.",)
                )
            return Recognized(source=source, artifacts=artifacts | {"onnx": {"format": "onnx"}})
        if not outline:
            return None
        if library_version("diffusers") is None:
            line = "# Name a folder or URL with this pipeline's configuration under kind.files."
            return Recognized(source=source, artifacts=artifacts, lines=(line,))
        from weightsmith.models.kinds.diffusers.single_file import proposed_configuration

        lines = (
            "  # onnx: {format: onnx}   # for a pipeline with a UNet",
            "# kind.files is what diffusers takes for such a file. A fine-tune may need another scheduler.",
        )
        return Recognized({"files": [proposed_configuration(outline)]}, source, artifacts, lines)

    def validate(self) -> None:
        if self.spec.model is not None:
            raise WeightsmithError(
                f"diffusers makes the pipeline from its {INDEX}, so leave out `model` or `kind`"
            )

    def file_patterns(self) -> tuple[str, ...]:
        return files.PATTERNS

    def components(self) -> list[str]:
        return self._files.models()

    def single_file_conversion(self, outline: Outline) -> dict[str, Converted] | None:
        """The components' weights in a checkpoint that is no folder. None if it has their names."""
        from weightsmith.transforms.conversion import Converted

        if all(name.partition(".")[0] in self.components() for name in outline):
            return None
        if component := self._files.at_the_top:
            return {
                f"{component}.{name}": Converted.whole(name, shape) for name, (_, shape) in outline.items()
            }
        from weightsmith.models.kinds.diffusers.single_file import conversion

        return conversion(outline, self._files, self._loader)

    # Making the model.

    def pipeline_class(self) -> Any:
        return self._loader.pipeline_class()

    def empty_module(self) -> nn.Module:
        return self._loader.assemble({name: self._loader.empty_component(name) for name in self._present})

    def load(self, weights: Weights) -> Opened:
        return self._with_absent(self._loader.load(weights))

    def load_component(self, name: str, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> nn.Module:
        return self._loader.component(name, tensors, dtype).module

    def open_source(self) -> Opened | None:
        checkpoint = self.source.open().checkpoint
        # Outside `busy`, so that importing the library is tracked.
        self.pipeline_class()
        # The source's tensors are facts already. Tracking this read would add the files' paths to them.
        with busy:
            if checkpoint.components:
                return self._with_absent(self._loader.open_components(checkpoint))
            if checkpoint.container in ("safetensors", "torch") and _original_tensors(checkpoint):
                return self._loader.open_single_file(checkpoint, self._present)
        return None

    # Running it.

    def signature(self, module: nn.Module) -> dict[str, GraphSpec]:
        from weightsmith.models.kinds.diffusers import graphs

        try:
            calls = graphs.first_calls(module, partial(self._run_built_in, module))
        except (WeightsmithError, MemoryError):
            raise
        except Exception as error:
            raise NoSignatureError(
                f"{self.pipeline_class().__name__} can't be called with a prompt and the usual arguments "
                f"({type(error).__name__}: {str(error)[:200]}). Give what it needs under `kind.arguments`."
            ) from error
        whole = {WHOLE: GraphSpec({"prompt": Input((1,), "int64", data=FROM_KIND)}, _GENERATE)}
        if self._files.export_obstacle():
            return whole
        return whole | graphs.signatures(module, calls)

    def validate_export(self, module: nn.Module) -> None:
        if obstacle := self._files.export_obstacle():
            raise WeightsmithError(
                f"{obstacle}. Use `format: native`, or write `graphs` with a `call` for each component."
            )

    def callee(self, module: nn.Module, call: str) -> Callable[..., Any] | None:
        from weightsmith.models.kinds.diffusers import graphs

        if call == graphs.DENOISE:
            return graphs.denoiser(module)
        if call == _GENERATE:
            return lambda prompt: self._run(module, int(prompt))
        return None

    def batches(self, module: Callable[[], nn.Module], graph: ModelSpec) -> Batches:
        from weightsmith.models.kinds.diffusers import graphs
        from weightsmith.models.kinds.diffusers.pipeline import FEW_PROMPTS, Runs

        if graph.call == _GENERATE:
            return Runs(self._prompts, are_built_in=self.spec.samples is None)
        call, loaded = graph.call or "", module()
        runs = min(FEW_PROMPTS, len(self._prompts))
        samples = graphs.samples(loaded, call, self._prompts, partial(self._run, loaded), runs)
        return graphs.SampleBatches(samples, self.spec.samples is None or call.startswith("vae."))

    def run_built_in_samples(self, module: nn.Module) -> None:
        from weightsmith.models.kinds.diffusers.pipeline import FEW_PROMPTS

        for number in range(FEW_PROMPTS):
            self._run_built_in(module, number)

    def with_graphs(self, runners: GraphRunners) -> nn.Module:
        import torch

        from weightsmith.models.kinds.diffusers.graphs import replace_with_graphs

        weights = self.source.open().weights
        components = {}
        for name in self._present:
            if name in runners or (name == "vae" and runners.keys() >= {"vae_decoder", "vae_encoder"}):
                # Memory that is never touched takes no room.
                components[name] = self._loader.empty_component(name).to_empty(device="cpu")
            else:
                components[name] = self.load_component(name, of_component(weights, name), torch.float32)
        module = self._loader.assemble(components)
        replace_with_graphs(module, runners)
        return module

    # Writing what the ecosystem opens.

    def write_side_files(self, folder: Path) -> None:
        from weightsmith.models.kinds.transformers.version4 import adapt_folder

        files.write_contents(self._files.for_export(self._loader.defaults), folder)
        convert_card(folder, self.spec)
        for name, (library, _) in self._files.classes.items():
            if library == "transformers" and (folder / name).is_dir():
                adapt_folder(folder / name, partial(self._loader.tokenizer, name))

    def left_out_of_exports(self) -> list[str]:
        if files.SAFETY_CHECKER not in self._files.classes:
            return []
        return [
            f"It has no graph for {files.SAFETY_CHECKER}. To keep that, give Optimum's `from_pretrained` the "
            "source's, with its feature_extractor."
        ]

    def store_component(
        self,
        name: str,
        tensors: Mapping[str, Tensor],
        path: Path,
        threads: int | None,
        storage: NativeStorage,
    ) -> None:
        from weightsmith.checkpoints.writers.shards import write_customary

        stem = "model" if self._files.is_of_transformers(name) else "diffusion_pytorch_model"
        write_customary(path / name, stem, storage.variant, tensors, storage.shard_size, threads)

    def store_configuration(
        self, path: Path, components: Collection[str], in_float32: Collection[str]
    ) -> None:
        from weightsmith.transforms.select import matching

        allowed = matching(self._lacking, self.spec.load.allow_missing)
        if lacking := [name.removesuffix(".*") for name in self._lacking if name not in allowed]:
            raise WeightsmithError(
                f"the pipeline's folder has no weights for {listing(lacking)}. Download them too."
            )
        files.write_contents(self._files.for_native(components, in_float32), path)
        convert_card(path, self.spec)

    def check_configuration(
        self, path: Path, components: Collection[str], in_float32: Collection[str]
    ) -> None:
        files.check_contents(self._files.for_native(components, in_float32), path, self.spec)

    def float32_advice(self) -> str:
        return (
            "`from_pretrained` casts every component to the `dtype` that it is given, so give none, unless "
            "the pipeline casts its autoencoder up by itself, as SDXL does."
        )

    def read_native(self, path: Path) -> Weights:
        from weightsmith.checkpoints.find import TOP, find_weights
        from weightsmith.checkpoints.open import open_checkpoint

        return find_weights(open_checkpoint(path), TOP)[1]

    def reopen(self, path: Path) -> Opened:
        return self._loader.reopen(path, None)

    def reopen_as_stored(self, path: Path) -> Opened:
        from weightsmith.tensors.weights import Weights

        weights = self.read_native(path)
        names = components_of(weights, self.components())
        dtypes = {name: main_dtype(Weights(of_component(weights, name))) or "float32" for name in names}
        return self._loader.reopen(path, dtypes)

    # For the methods above.

    @cached_property
    def folder(self) -> Path:
        """A folder with the pipeline's files, each in its component's subfolder."""
        folder = self.scratch_folder()
        files.write_contents(dict(self._files.files), folder)
        return folder

    @cached_property
    def _files(self) -> files.PipelineFiles:
        found = files.PipelineFiles(self.source.files)
        found.require_all()
        return found

    @cached_property
    def _loader(self) -> PipelineLoader:
        self.require_libraries()
        from weightsmith.models.kinds.diffusers.loading import PipelineLoader

        return PipelineLoader(self._files, self.folder)

    @cached_property
    def _present(self) -> list[str]:
        """The components that the source has weights for."""
        return components_of(self.source.open().weights, self.components())

    @cached_property
    def _prompts(self) -> list[str]:
        from weightsmith.models.kinds.diffusers.pipeline import PROMPTS
        from weightsmith.models.kinds.samples import read_texts

        return [texts[0] for texts in read_texts(self.spec.samples, self.source.root)] or list(PROMPTS)

    @property
    def _lacking(self) -> list[str]:
        """Globs of the weights that the source's folder should have. A single file needn't have them all."""
        if not self.source.open().checkpoint.components:
            return []
        return [f"{name}.*" for name in self._files.without_weights(self._present)]

    def _with_absent(self, opened: Opened) -> Opened:
        return Opened(opened.module, [*opened.missing, *self._lacking], opened.unexpected)

    def _run(self, module: nn.Module, number: int) -> Tensors:
        from weightsmith.models.kinds.diffusers.pipeline import run

        return run(module, self._prompts[number], self.spec.seed + number, number, self.options.arguments)

    def _run_built_in(self, module: nn.Module, number: int) -> Tensors:
        from weightsmith.models.kinds.diffusers.pipeline import PROMPTS, run

        return run(module, PROMPTS[number], self.spec.seed + number, number, self.options.arguments)


def _without_averages(checkpoint: Checkpoint) -> dict[str, str]:
    """`source.weights` as `from_single_file` chooses it, if the file has moving averages too."""
    from weightsmith.checkpoints.find import candidates

    places = [each.place for each in candidates(checkpoint)]
    raw = [place for place in places if place.endswith("no_ema")]
    if raw and len(places) > 1:
        return {"weights": raw[0]}
    return {}


def _original_tensors(checkpoint: Checkpoint) -> Outline:
    """The tensors of a whole pipeline in its authors' layout. Empty for any other checkpoint."""
    from weightsmith.checkpoints.tree import children
    from weightsmith.tensors.tensor import Tensor

    entries = children(checkpoint.tree)
    if "state_dict" in entries:
        entries = children(entries["state_dict"])
    tensors = {name: each for name, each in entries.items() if isinstance(each, Tensor)}
    has_denoiser = any(name.startswith(_ORIGINAL_DENOISER) for name in tensors)
    if not (has_denoiser and any(name.startswith(_ORIGINAL_AUTOENCODERS) for name in tensors)):
        return {}
    return {name: (each.dtype.name, each.shape) for name, each in tensors.items()}
