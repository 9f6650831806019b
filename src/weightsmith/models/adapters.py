"""Having peft or diffusers put a source's adapters on its base model, as their owner runs them."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import peft
import safetensors.torch
import torch

from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.models.loading import without_wrappers
from weightsmith.models.torch_interop import to_torch
from weightsmith.tracking.hooks.origins import busy
from weightsmith.transforms.lora.adapter import LoraAdapter
from weightsmith.transforms.lora.diffusion import DiffusionLora
from weightsmith.transforms.lora.merge import Merge
from weightsmith.transforms.lora.targets import Targets

_PREFIX = "base_model.model."


class Adapted(NamedTuple):
    """A model that runs an adapter unmerged, and the library's function that merges it in place."""

    module: torch.nn.Module
    merged: Callable[[], torch.nn.Module]


def with_adapters(base: torch.nn.Module, merge: Merge) -> Adapted:
    """`base` with the last adapter on it. The library has merged those before it."""
    _fill_resized(base, merge)
    *earlier, last = merge.targets
    for targets in earlier:
        base = _with_adapter(base, targets, merge).merged()
    return _with_adapter(base, last, merge)


def _with_adapter(base: torch.nn.Module, targets: Targets, merge: Merge) -> Adapted:
    adapter = targets.adapter
    if not isinstance(adapter, DiffusionLora):
        adapted = _peft_model(base, targets, merge)
        return Adapted(adapted.get_base_model(), partial(_merged_by_peft, adapted))
    from weightsmith.models.kinds.diffusers import lora_loaders

    lora_loaders.load(base, adapter.weights_file, adapter.reading.loader, adapter.spec.scale)
    return Adapted(base, partial(lora_loaders.fused, base))


def _merged_by_peft(adapted: Any) -> torch.nn.Module:
    """peft's own merge. It changes weights in place, so each layer gets its own copy of a tied one first."""
    seen = set()
    for layer in adapted.modules():
        for name, parameter in list(layer.named_parameters(recurse=False)):
            if id(parameter) in seen:
                setattr(layer, name, torch.nn.Parameter(parameter.detach().clone()))
            seen.add(id(parameter))
    merged: torch.nn.Module = adapted.merge_and_unload()
    # Otherwise peft takes the next adapter for a second one beside it.
    vars(merged).pop("peft_config", None)
    return merged


def _fill_resized(base: torch.nn.Module, merge: Merge) -> None:
    """Give a tensor that the fine-tune has resized the values that it had before."""
    for name, tensor in base.state_dict().items():
        stored = merge.layout.whole_in(merge.base, without_wrappers(name))
        if stored and (old := merge.base[stored]).shape != tensor.shape:
            shared = tuple(slice(min(sizes)) for sizes in zip(old.shape, tensor.shape, strict=True))
            tensor[shared] = to_torch(old)[shared].to(tensor.dtype)


def _peft_model(base: torch.nn.Module, targets: Targets, merge: Merge) -> Any:
    adapter = targets.adapter
    assert isinstance(adapter, LoraAdapter)
    config, state = _read(adapter)
    modules = {without_wrappers(name): name for name, _ in base.named_modules()}
    names = {old: modules.get(new) for old, new in targets.modules.items()}
    names_layers = config.target_modules or config.target_parameters
    if not names_layers or any(new not in (old, None) for old, new in names.items()):
        state = _under_model_names(config, state, targets, names)
    _untie_what_differs(base, targets, merge.layout.ties)

    adapted = peft.PeftModel(base, config)
    peft.set_peft_model_state_dict(adapted, state)
    for layer in adapted.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.set_scale("default", adapter.spec.scale)
    return adapted.eval()


def _read(adapter: LoraAdapter) -> tuple[Any, dict[str, torch.Tensor]]:
    """peft's configuration and state dict, from the adapter's own files."""
    # The merged tensors are facts already. Tracking these reads would add the files' paths to them.
    with busy:
        config: Any = peft.LoraConfig.from_pretrained(str(adapter.config_file.parent))
        if open_checkpoint(adapter.weights_file).container == "safetensors":
            state = safetensors.torch.load_file(adapter.weights_file)
        else:
            state = torch.load(adapter.weights_file, map_location="cpu", weights_only=True)
    # A task's class only adds to the call. Its head is among the saved tensors either way.
    config.task_type = None
    return config, {_PREFIX + key.removeprefix(_PREFIX): tensor for key, tensor in state.items()}


def _under_model_names(
    config: Any, state: dict[str, torch.Tensor], targets: Targets, names: dict[str, str | None]
) -> dict[str, torch.Tensor]:
    """peft can't load an adapter that has older names, or a prefix more or less. So give it the model's."""
    known = {old: new for old, new in names.items() if new is not None}
    config.layers_to_transform = config.layers_pattern = config.exclude_modules = None
    config.target_modules, config.rank_pattern, config.alpha_pattern = set(), {}, {}
    parameters = set()
    for addition in targets.additions:
        module, _, leaf = addition.parameter.rpartition(".")
        target = next((new for new in known.values() if without_wrappers(new) == module), None)
        if target is None:
            continue
        if addition.is_parameter:
            target = f"{target}.{leaf}"
            parameters.add(target)
        else:
            config.target_modules.add(target)
        config.rank_pattern[f"^{target}"] = addition.layer.rank
        config.alpha_pattern[f"^{target}"] = addition.layer.alpha
    config.target_parameters = sorted(parameters) or None
    saved = (old for old in known if targets.adapter.is_saved_module(f"{old}."))
    config.modules_to_save = _outermost(known[old] for old in saved) or None
    if isinstance(config.trainable_token_indices, dict):
        config.trainable_token_indices = {
            known[module]: tokens.indices for module, tokens in targets.adapter.tokens.items()
        }

    renamed = {}
    for key, tensor in state.items():
        name = key.removeprefix(_PREFIX)
        if module := max((old for old in known if name.startswith(f"{old}.")), key=len, default=""):
            renamed[_PREFIX + known[module] + name.removeprefix(module)] = tensor
    return renamed


def _outermost(modules: Iterable[str]) -> list[str]:
    names = sorted(modules)
    return [name for name in names if not any(name.startswith(f"{other}.") for other in names)]


def _untie_what_differs(base: torch.nn.Module, targets: Targets, ties: list[list[str]]) -> None:
    """Tied tensors that the adapter holds with different values were untied before it was trained."""
    for names in ties:
        saved = [name for name in names if name in targets.saved and name not in targets.copies]
        for name in saved[1:]:
            if not torch.equal(to_torch(targets.saved[name]), to_torch(targets.saved[saved[0]])):
                module, _, leaf = name.rpartition(".")
                copy = torch.nn.Parameter(base.get_parameter(name).detach().clone())
                setattr(base.get_submodule(module), leaf, copy)
