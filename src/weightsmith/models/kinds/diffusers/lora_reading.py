"""What diffusers makes of a LoRA file, found by having it load the file into a model without values.

diffusers renames, splits and scales the tensors, and leaves out those that it doesn't know, often without a
word. So each of the file's tensors is followed into the layers, and one that doesn't arrive is refused.
"""

import math
import re
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from weightsmith.errors import listing
from weightsmith.models.kinds.diffusers.lora_loaders import (
    ADAPTER,
    Loader,
    is_of_one_component,
    is_pipeline,
    loaders_for,
    lora_layers,
    quietly,
    read_state,
)
from weightsmith.models.seeding import seeded
from weightsmith.models.torch_interop import from_torch
from weightsmith.models.value_flow import (
    CallWatcher,
    Labels,
    TorchCall,
    takes_only_the_shape,
    tensors_in,
    writes_in_place,
)
from weightsmith.transforms.lora.adapter import cannot_merge
from weightsmith.transforms.lora.diffusion import USE_DIFFUSERS, USE_ITS_TRAINER
from weightsmith.transforms.source_model import LoraFile, LoraLayer, LoraReading, LoraTensor

# The keys of the file's tensors that a tensor is made of, each with the number that it was multiplied by.
_Origins = Mapping[str, float]
_State = Mapping[str, torch.Tensor]

_MULTIPLICATIONS = frozenset({"mul", "mul_", "__mul__", "__rmul__", "__imul__"})
_DIVISIONS = frozenset({"div", "div_", "__truediv__", "__itruediv__"})
# diffusers may work out a scale in the file's 16-bit type.
_SCALE_TOLERANCE = 1e-2
_LONGEST_CAUSE = 300


@dataclass(frozen=True)
class _Failure:
    """Why a loader won't do, and how far it got: the number of the file's tensors that arrived."""

    cause: str
    arrived: int = 0


def read_lora(file: LoraFile, empty_model: Callable[[], torch.nn.Module]) -> LoraReading:
    """The reading of the first loader that takes all of the file."""
    readings, failures = [], []
    with quietly(), seeded(0):
        original = read_state(Path(file.path))
        for loader in loaders_for(empty_model(), original):
            outcome = _try_loader(loader, _with_zeros(empty_model()), file, original)
            if isinstance(outcome, _Failure):
                failures.append(outcome)
            elif is_of_one_component(loader):
                readings.append(outcome)
            else:
                return outcome
    if len(readings) > 1:
        components = [next(iter(reading.layers)).partition(".")[0] for reading in readings]
        raise cannot_merge(
            file.name,
            f"its keys name no component, and fit {' and '.join(components)}. Save it with the pipeline's "
            "save_lora_weights, or use that component's folder as the source.",
        )
    if readings:
        return readings[0]
    if not failures:
        raise cannot_merge(
            file.name,
            f"diffusers has no loader that puts its {next(iter(original))!r} on this model. "
            "Is it for another model?",
        )
    raise cannot_merge(file.name, max(failures, key=lambda failure: failure.arrived).cause)


def _try_loader(loader: Loader, module: Any, file: LoraFile, original: _State) -> LoraReading | _Failure:
    # A loader may change the tensors that it is given.
    state = read_state(Path(file.path))
    follower = _Follower(state)
    shapes = {name: each.weight.shape for name, each in module.named_modules() if _has_weight(each)}
    try:
        with follower, torch.no_grad():
            # What the file lacks then stays on the meta device.
            loader.load(module, state, low_cpu_mem_usage=True)
    except Exception as error:
        return _Failure(
            f"diffusers' {loader.name} fails on it. Is it for another model? {type(error).__name__}: "
            f"{_start_of(str(error))}"
        )
    layers = lora_layers(module)
    parts = {name: _parts_of(layer) for name, layer in layers.items()}
    arrived = {key for each in parts.values() for tensor in each.values() for key in follower.origins[tensor]}
    if cause := (
        _resized(layers, shapes)
        or _left_out(original, arrived, module)
        or _incomplete(parts)
        or _misscaled(original, layers, follower)
    ):
        return _Failure(cause, len(arrived))
    readings = {}
    for name, layer in layers.items():
        tensors = {
            part: _described(tensor, follower.origins[tensor], original)
            for part, tensor in parts[name].items()
        }
        readings[name] = LoraLayer(tensors, float(layer.scaling[ADAPTER]))
    return LoraReading(loader.name, readings)


class _Follower(CallWatcher):
    """Knows which of the file's tensors each tensor is made of. A single number counts as a factor."""

    def __init__(self, state: _State) -> None:
        super().__init__()
        self.origins: Labels[_Origins] = Labels({}, by_storage=True)
        for key, tensor in state.items():
            if not _is_alpha(key, tensor):
                self.origins[tensor] = {key: 1.0}

    def handle(self, call: TorchCall) -> Any:
        result = call.run()
        origins = {key: factor for each in call.tensors() for key, factor in self.origins[each].items()}
        if not origins or takes_only_the_shape(call.name):
            return result
        factor = self._factor(call)
        origins = {key: factor * earlier for key, earlier in origins.items()}
        for tensor in tensors_in(call.args[0] if writes_in_place(call.name) else result):
            self.origins[tensor] = origins
        return result

    def _factor(self, call: TorchCall) -> float:
        if call.name not in _MULTIPLICATIONS | _DIVISIONS:
            return 1.0
        for operand in call.args:
            is_tensor = isinstance(operand, torch.Tensor)
            if not is_tensor or (operand.numel() == 1 and not self.origins[operand]):
                return float(operand) if call.name in _MULTIPLICATIONS else 1 / float(operand)
        return 1.0


def _with_zeros(module: torch.nn.Module) -> torch.nn.Module:
    """Give a module without values zeros that take no memory. On the meta device, peft loses the LoRA's."""
    for layer in module.modules():
        for name, tensor in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
            zeros = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
            if tensor.dim() < 2:
                # Some loaders write to norms.
                zeros = zeros.clone()
            if isinstance(tensor, torch.nn.Parameter):
                zeros = torch.nn.Parameter(zeros, requires_grad=False)
            setattr(layer, name, zeros)
    return module


def _has_weight(layer: torch.nn.Module) -> bool:
    return isinstance(getattr(layer, "weight", None), torch.Tensor)


def _parts_of(layer: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A LoRA layer's own tensors, by names such as `A` and `B.bias`."""
    return {
        name.removeprefix("lora_").replace(f".{ADAPTER}", "").removesuffix(".weight"): tensor
        for name, tensor in layer.named_parameters(remove_duplicate=False)
        if name.startswith("lora_")
    }


def _is_alpha(key: str, tensor: torch.Tensor) -> bool:
    return key.endswith("alpha") and tensor.numel() == 1


def _layer_of(key: str) -> str:
    """What the keys of one layer's tensors, its alpha among them, have in common."""
    return re.sub(r"([._]lora(_linear_layer)?[._](A|B|down|up)(\..*)?|(_lora)?\.(lora_)?alpha)$", "", key)


def _resized(layers: Mapping[str, Any], shapes: Mapping[str, torch.Size]) -> str:
    for name, layer in layers.items():
        if name in shapes and layer.get_base_layer().weight.shape != shapes[name]:
            return (
                f"diffusers has to enlarge {name!r} for it, as for Flux's control LoRAs. Is it for another "
                f"model? Otherwise: {USE_DIFFUSERS}"
            )
    return ""


def _left_out(original: _State, arrived: set[str], module: torch.nn.Module) -> str:
    """The cause to refuse a file of which some tensors have no place. Those that add nothing need none."""
    lost = {key: each for key, each in original.items() if key not in arrived and not _is_alpha(key, each)}
    zeros = {key for key, tensor in lost.items() if not tensor.float().any()}
    # If one matrix is zero, as for a text encoder that wasn't trained, the other adds nothing either.
    layer_by_matrix = {key: _layer_of(key) for key, tensor in lost.items() if tensor.dim() > 1}
    untrained = {layer for key, layer in layer_by_matrix.items() if key in zeros}
    names = [key for key in lost if key not in zeros and layer_by_matrix.get(key) not in untrained]
    if arrived and not names:
        return ""
    if not arrived:
        return (
            f"diffusers finds no layer of this model for any of its tensors: {listing(lost, 2)}. "
            "Is it for another model?"
        )
    remedy = f"Is it for another model? Otherwise remove them from the file. Or: {USE_ITS_TRAINER}"
    if not is_pipeline(module):
        remedy = (
            "If they are for other components, such as text encoders, use `kind: diffusers` with the whole "
            "pipeline as the source, or remove them from the file. Otherwise it may be for another model."
        )
    return f"diffusers would leave out {len(names)} of its tensors: {listing(names, 2)}. {remedy}"


def _incomplete(parts: Mapping[str, _State]) -> str:
    for name, tensors in parts.items():
        for part, tensor in tensors.items():
            if tensor.is_meta:
                return f"it lacks the lora_{part} of {name!r}. Save it again."
    return ""


def _misscaled(original: _State, layers: Mapping[str, Any], follower: _Follower) -> str:
    """The cause to refuse a file whose `alpha` tensors diffusers doesn't follow.

    Where a file has any, each layer is scaled by its alpha over its rank, and one without an alpha by 1.
    """
    alphas = {_layer_of(key): float(each) for key, each in original.items() if _is_alpha(key, each)}
    if not alphas:
        return ""
    for layer in layers.values():
        parts = _parts_of(layer)
        if "A" not in parts:
            continue
        downs, ups = follower.origins[parts["A"]], follower.origins[parts["B"]]
        up_factors = {_layer_of(key): factor for key, factor in ups.items()}
        for key, factor in downs.items():
            name, rank = _layer_of(key), original[key].shape[0]
            wanted = alphas.get(name, rank) / rank
            found = float(layer.scaling[ADAPTER]) * factor * up_factors.get(name, 1.0)
            if not math.isclose(found, wanted, rel_tol=_SCALE_TOLERANCE):
                return (
                    f"it scales {name!r} by {wanted:.3g}, its alpha over its rank, and diffusers would scale "
                    f"it by {found:.3g}. Multiply each up matrix by its alpha over its rank, and remove the "
                    f"alphas from the file. Or: {USE_ITS_TRAINER}"
                )
    layers_in_file = {_layer_of(key) for key, each in original.items() if not _is_alpha(key, each)}
    if strays := sorted(alphas.keys() - layers_in_file):
        return f"it has an alpha for {strays[0]!r}, and no matrices of that name. Save it again."
    return ""


def _described(tensor: torch.Tensor, origins: _Origins, original: _State) -> LoraTensor:
    """One of a layer's tensors, by its key if the file has it as it is."""
    shape = tuple(tensor.shape)
    for key in origins:
        if torch.equal(original[key].to(tensor.dtype), tensor):
            return LoraTensor(shape, key)
    for key in origins:
        # It takes less memory in the file's type, which diffusers has widened.
        narrow = tensor.to(original[key].dtype)
        if torch.equal(narrow.to(tensor.dtype), tensor):
            tensor = narrow
            break
    values = from_torch(tensor)
    return LoraTensor(shape, None, values.array().tobytes(), values.dtype.name)


def _start_of(message: str) -> str:
    """diffusers' errors go on to list every key."""
    return textwrap.shorten(message, _LONGEST_CAUSE, placeholder=" ...")
