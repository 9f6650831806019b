"""Having the libraries make a pipeline and its components. No code that comes with it is run."""

import inspect
import json
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import accelerate
import diffusers
import torch
import transformers

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.components import INDEX, components_of, of_component
from weightsmith.checkpoints.folders import variant_in
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.errors import WeightsmithError, listing
from weightsmith.models.interception import in_type_of, intercept
from weightsmith.models.kinds.base import CannotOpenError, Opened, library_errors
from weightsmith.models.kinds.diffusers import internals
from weightsmith.models.kinds.diffusers.files import CLASS_KEY, PipelineFiles
from weightsmith.models.kinds.diffusers.pipeline import PipelineModule
from weightsmith.models.torch_interop import to_state_dict
from weightsmith.storage.sharing import link_for_reading
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.weights import Weights

# The same modules without their types, which are incomplete.
_diffusers: Any = diffusers
_transformers: Any = transformers
_OWN_CODE = (
    "Weightsmith runs no code that comes with a pipeline. Build its components in recipes of their own."
)


class PipelineLoader:
    """Makes one pipeline. `folder` has its files, without the weights."""

    def __init__(self, files: PipelineFiles, folder: Path) -> None:
        self._files = files
        self._folder = folder
        _diffusers.utils.logging.disable_progress_bar()
        _transformers.utils.logging.disable_progress_bar()
        # The library would import whatever the index names.
        for name, (library, class_name) in files.classes.items():
            if library not in ("diffusers", "transformers") and not hasattr(diffusers.pipelines, library):
                raise WeightsmithError(
                    f"{INDEX} says that {name} is {library}.{class_name}, which is no class of diffusers or "
                    f"transformers. {_OWN_CODE}"
                )

    def pipeline_class(self) -> Any:
        name = self._files.index.get(CLASS_KEY)
        with self._errors(f"importing {name}"):
            found = getattr(diffusers, name, None) if isinstance(name, str) else None
        if not (isinstance(found, type) and issubclass(found, _diffusers.DiffusionPipeline)):
            raise WeightsmithError(
                f"diffusers {diffusers.__version__} has no pipeline {name}, which {INDEX} names. Upgrade "
                f"diffusers if that is a new one. {_OWN_CODE}"
            )
        return found

    def load(self, weights: Weights) -> Opened:
        """A float32 pipeline with these weights. It lacks the components that have none."""
        names = components_of(weights, self._files.models())
        return self._join(
            {name: self.component(name, of_component(weights, name), torch.float32) for name in names}
        )

    def component(self, name: str, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> Opened:
        """One component with these tensors, as its `from_pretrained` would make it of a file."""
        model_class = self._class_of(name)
        with self._errors(f"making {name}"):
            state: dict[str, torch.Tensor] = to_state_dict(Weights(tensors))
            if issubclass(model_class, _transformers.PreTrainedModel):
                config = model_class.config_class.from_pretrained(self._folder / name)
                return _from_pretrained(model_class, None, dtype, config=config, state_dict=state)
            model = self.empty_component(name)
            state = internals.with_present_names(model, state)
            for key, tensor in state.items():
                if tensor.is_floating_point():
                    state[key] = tensor.to(torch.float32 if internals.stays_in_float32(model, key) else dtype)
            report = model.load_state_dict(state, strict=False, assign=True)
        _fill_missing(model)
        return Opened(model, report.missing_keys, internals.without_ignored(model, report.unexpected_keys))

    def empty_component(self, name: str) -> Any:
        """A component whose parameters are on the meta device."""
        model_class = self._class_of(name)
        with self._errors(f"making {name}"), accelerate.init_empty_weights():
            if issubclass(model_class, _transformers.PreTrainedModel):
                return model_class(model_class.config_class.from_pretrained(self._folder / name))
            return model_class.from_config(self._files.config(name))

    def assemble(self, components: Mapping[str, torch.nn.Module]) -> PipelineModule:
        """The pipeline of these models, with its own scheduler and tokenizers."""
        pipeline_class = self.pipeline_class()
        self.require_components(components)
        with self._errors(f"making {pipeline_class.__name__}"):
            pipeline = pipeline_class.from_pretrained(self._folder, **components, **self._absent(components))
        return PipelineModule(pipeline, list(components))

    def require_components(self, present: Collection[str]) -> None:
        """Raise unless these are all the models that the pipeline can't do without."""
        pipeline_class = self.pipeline_class()
        absent = self._files.without_weights(present)
        if needed := [name for name in absent if name not in internals.optional_components(pipeline_class)]:
            raise WeightsmithError(
                f"{pipeline_class.__name__} needs {listing(needed)}, for which there are no weights. "
                "Use a checkpoint of the whole pipeline."
            )

    def defaults(self, name: str) -> dict[str, Any]:
        """What one of diffusers' models takes for the keys that its config.json lacks."""
        parameters = inspect.signature(self._class_of(name)).parameters.values()
        defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        as_json: dict[str, Any] = json.loads(json.dumps(defaults))
        return as_json

    def open_components(self, checkpoint: Checkpoint) -> Opened:
        """The pipeline as the libraries make it of each component's own files."""
        opened = {}
        with _opening(), tempfile.TemporaryDirectory() as scratch:
            for name, own in checkpoint.components.items():
                folder = Path(scratch, name)
                self._link(name, own, folder)
                opened[name] = _from_pretrained(self._class_of(name), folder, torch.float32)
        return self._join(opened)

    def open_single_file(self, checkpoint: Checkpoint, names: Collection[str]) -> Opened:
        """The pipeline as `from_single_file` makes it. It reads a torch file with `weights_only`."""
        with _opening(), tempfile.TemporaryDirectory() as scratch:
            # The library tells the container by the file's ending.
            link = Path(
                scratch, "model.safetensors" if checkpoint.container == "safetensors" else "model.ckpt"
            )
            link_for_reading(link, checkpoint.files[0])
            pipeline = self.pipeline_class().from_single_file(
                str(link),
                config=str(self._folder),
                local_files_only=True,
                dtype=torch.float32,
                **self._absent(names),
            )
        module = PipelineModule(pipeline, list(names))
        for component in module.children():
            if isinstance(component, _transformers.PreTrainedModel):
                component.set_attn_implementation("eager")
        return Opened(module)

    def reopen(self, path: Path, dtypes: Mapping[str, str] | None) -> Opened:
        """Open a native folder as its user would: with a type for each component, or asking for none."""
        checkpoint = open_checkpoint(path)
        first = next(iter(checkpoint.components.values()))
        arguments: dict[str, Any] = {"variant": variant_in(first.files[0].name)}
        if dtypes:
            arguments["dtype"] = {name: getattr(torch, dtype) for name, dtype in dtypes.items()}
        pipeline = _diffusers.DiffusionPipeline.from_pretrained(
            path, **arguments, **self._absent(checkpoint.components)
        )
        module = PipelineModule(pipeline, list(checkpoint.components))
        for component in module.children():
            _fill_missing(component)
        if dtypes and len(set(dtypes.values())) > 1:
            for component in module.children():
                for method in ("forward", "encode", "decode"):
                    if hasattr(component, method):
                        intercept(component, method, partial(_called_in_its_type, component))
        return Opened(module)

    def tokenizer(self, name: str) -> Any:
        with self._errors(f"reading {name}"):
            return internals.component_class(*self._files.classes[name]).from_pretrained(self._folder / name)

    def convert(self, name: str, state: Mapping[str, torch.Tensor]) -> Any:
        """The component that the library makes of a single file's tensors. None if they don't hold it."""
        with self._errors(f"taking {name} from the single file"):
            return internals.from_single_file(name, *self._files.classes[name], state, self._folder)

    def _absent(self, present: Collection[str]) -> dict[str, None]:
        """None for each component that is left out, which some pipelines have to be told."""
        index, listed = self._files.index, self._files.classes
        unlisted = [name for name in index if isinstance(index[name], list) and name not in listed]
        taken = inspect.signature(self.pipeline_class()).parameters
        return dict.fromkeys(
            name for name in (*self._files.without_weights(present), *unlisted) if name in taken
        )

    def _join(self, opened: Mapping[str, Opened]) -> Opened:
        module = self.assemble({name: each.module for name, each in opened.items()})
        missing = [f"{name}.{key}" for name, each in opened.items() for key in each.missing]
        unexpected = [f"{name}.{key}" for name, each in opened.items() for key in each.unexpected]
        return Opened(module, missing, unexpected)

    def _class_of(self, name: str) -> Any:
        library, class_name = self._files.classes[name]
        if self._files.config(name).get("quantization_config"):
            raise WeightsmithError(f"the weights of {name} are quantized. Use the pipeline from before that.")
        with self._errors(f"importing {class_name}"):
            found = internals.component_class(library, class_name)
        if not issubclass(found, _diffusers.ModelMixin | _transformers.PreTrainedModel):
            raise WeightsmithError(
                f"{name} has weights, and {INDEX} says that it is a {class_name}, which has none"
            )
        return found

    def _link(self, name: str, checkpoint: Checkpoint, folder: Path) -> None:
        """Make a component's folder of links, in which its weights have the name that is looked for first."""
        first, *shards = checkpoint.files
        is_safetensors = open_checkpoint(checkpoint.files[-1]).container == "safetensors"
        if self._files.is_of_transformers(name):
            entry = "model.safetensors" if is_safetensors else "pytorch_model.bin"
        else:
            entry = f"diffusion_pytorch_model.{'safetensors' if is_safetensors else 'bin'}"
        links = {file.name: file for file in (*(self._folder / name).iterdir(), *shards)}
        links[f"{entry}.index.json" if shards else entry] = first
        folder.mkdir()
        for link, file in links.items():
            link_for_reading(folder / link, file)

    def _errors(self, doing: str) -> AbstractContextManager[None]:
        return library_errors("diffusers", doing, self._folder)


@contextmanager
def _opening() -> Iterator[None]:
    try:
        yield
    except (WeightsmithError, MemoryError):
        raise
    except Exception as error:
        # Its text may hold paths, and this goes into the manifest.
        raise CannotOpenError(f"diffusers failed opening it: {type(error).__name__}") from error


def _from_pretrained(model_class: Any, folder: Path | None, dtype: torch.dtype, **arguments: Any) -> Opened:
    if issubclass(model_class, _transformers.PreTrainedModel) and dtype == torch.float32:
        # The plain attention is the one that every exporter can follow.
        arguments["attn_implementation"] = "eager"
    model, report = model_class.from_pretrained(folder, dtype=dtype, output_loading_info=True, **arguments)
    _fill_missing(model)
    return Opened(model, sorted(report["missing_keys"]), sorted(report["unexpected_keys"]))


def _fill_missing(model: torch.nn.Module) -> None:
    """Set the parameters without weights to NaN, so that using one fails. diffusers leaves them empty."""
    dtype = next((each.dtype for each in model.parameters() if not each.is_meta), None)
    for name, parameter in list(model.named_parameters()):
        if parameter.is_meta:
            owner, _, leaf = name.rpartition(".")
            blank = torch.nn.Parameter(torch.full(parameter.shape, torch.nan, dtype=dtype))
            setattr(model.get_submodule(owner), leaf, blank)


def _called_in_its_type(component: torch.nn.Module, method: Any, *args: Any, **kwargs: Any) -> Any:
    """A pipeline hands its tensors on as they are, so a consumer with components of two types casts them."""
    args, kwargs = in_type_of(component, (args, kwargs))
    return method(*args, **kwargs)
