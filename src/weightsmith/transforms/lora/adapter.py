"""Reading a PEFT LoRA adapter, and refusing any variant that we can't merge exactly."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from weightsmith.checkpoints.adapters import adapter_files, read_adapter_config
from weightsmith.checkpoints.find import find_weights
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.tensor import Tensor

USE_PEFT = "Merge it with peft's merge_and_unload, and use the result as the source."
# Settings that only choose layers, steer training or describe the adapter. Any other that is set is refused,
# because a later peft may add one that changes the arithmetic.
_HARMLESS_SETTINGS = frozenset(
    """base_model_name_or_path revision peft_version inference_mode target_modules exclude_modules
    layers_to_transform layers_pattern lora_dropout bias lora_bias megatron_core qalora_group_size eva_config
    corda_config astra_config lora_ga_config loftq_config runtime_config
    ensure_weight_tying merge_weights""".split()  # noqa: SIM905
)
# The other initializations, such as PiSSA, take their first values out of the base weights.
_PLAIN_INITIALIZATIONS = ("gaussian", "eva", "orthogonal", "nora", "mica")
# Captures the module and the part, as `a.q_proj` and `A.weight` in `a.q_proj.lora_A.weight`.
_LORA_KEY = re.compile(
    r"(?:(.+)\.)?lora_(A\.weight|B\.weight|B\.bias|embedding_A|embedding_B|magnitude_vector(?:\.weight)?)"
)


class LoraConfig(msgspec.Struct, frozen=True):
    """adapter_config.json, with peft's defaults."""

    peft_type: str = "LORA"
    r: int = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, int] = {}
    alpha_pattern: dict[str, float] = {}
    use_rslora: bool = False
    use_dora: bool = False
    fan_in_fan_out: bool = False
    init_lora_weights: bool | str = True
    modules_to_save: list[str] = []
    task_type: str = ""
    auto_mapping: dict[str, Any] = {}


@dataclass(frozen=True)
class AdaptedLayer:
    """An adapter's tensors for one layer, whose weight gains `scaling × up @ down`."""

    down: Tensor
    up: Tensor
    scaling: float
    is_embedding: bool
    bias: Tensor | None
    # DoRA's norm for each output.
    magnitude: Tensor | None


class LoraAdapter:
    """An opened and checked adapter. `name` is what messages call it, and `scale` multiplies its effect."""

    def __init__(self, path: Path, name: str, scale: float = 1.0) -> None:
        self.name = name
        config_file, weights_file = adapter_files(path)
        self.config = self._checked_config(read_adapter_config(config_file))
        # Whole tensors that replace the base's, or are new, such as a classifier.
        self.saved: dict[str, Tensor] = {}
        parts: dict[str, dict[str, Tensor]] = {}
        _, tensors = find_weights(open_checkpoint(weights_file), "")
        for key, tensor in tensors.items():
            key = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
            if not tensor.size:
                raise self.refusal(
                    f"its {key!r} is empty, as DeepSpeed ZeRO-3 leaves what it didn't gather. Save it again."
                )
            if match := _LORA_KEY.fullmatch(key):
                module_parts = parts.setdefault(match[1] or "", {})
                module_parts[match[2].removesuffix(".weight")] = tensor
            elif re.search(r"(^|\.)lora_", key):
                raise self.refusal(f"its {key!r} belongs to a variant that we can't merge. {USE_PEFT}")
            # With bias=all, peft saves the biases of a saved module's two copies as well.
            elif not re.search(r"\.(original_module|modules_to_save)\.", key):
                self.saved[key] = tensor
        # By the name of their module.
        self.layers = {module: self._layer(module, parts, scale) for module in parts}

    def refusal(self, cause: str) -> WeightsmithError:
        """The error to raise when the adapter can't be merged."""
        return WeightsmithError(f"source.lora: {self.name} can't be merged: {cause}")

    def is_saved_module(self, name: str) -> bool:
        """Whether the tensor is in one of `modules_to_save`. peft matches any end of a module's name."""
        return any(f"{module}." in name for module in self.config.modules_to_save)

    def _checked_config(self, settings: dict[str, Any]) -> LoraConfig:
        given = {key: value for key, value in settings.items() if value is not None}
        if given.get("peft_type", "LORA") != "LORA":
            raise self.refusal(f"its peft_type is {given['peft_type']!r}, not LORA. {USE_PEFT}")
        try:
            config = msgspec.convert(given, LoraConfig)
        except msgspec.ValidationError as error:
            raise self.refusal(f"its adapter_config.json is not as peft writes it: {error}") from None
        initialization = config.init_lora_weights
        if isinstance(initialization, str) and initialization.lower() not in _PLAIN_INITIALIZATIONS:
            raise self.refusal(
                f"its init_lora_weights is {initialization!r}, which changed the base weights before "
                "training. Save it as plain LoRA (path_initial_model_for_weight_conversion), or merge it "
                "with peft."
            )
        for key, value in given.items():
            if value and key not in _HARMLESS_SETTINGS and key not in LoraConfig.__struct_fields__:
                raise self.refusal(f"it sets {key!r}, a variant that we can't merge exactly. {USE_PEFT}")
        return config

    def _layer(self, module: str, modules: dict[str, dict[str, Tensor]], scale: float) -> AdaptedLayer:
        parts = modules[module]
        parent = module.removesuffix(".out_proj")
        # The projection inside MultiheadAttention has the attention's rank and alpha.
        owner = parent if parent in modules else module
        is_embedding = "embedding_A" in parts or "embedding_B" in parts
        prefix = "embedding_" if is_embedding else ""
        self._check_parts(module, parts, {f"{prefix}A", f"{prefix}B"})
        down = parts[f"{prefix}A"]
        up = parts[f"{prefix}B"]
        rank = int(self._setting(self.config.rank_pattern, owner, self.config.r))
        if down.shape[:1] != (rank,) or up.shape[1:2] != (rank,) or len(down.shape) < 2:
            raise self.refusal(
                f"its adapter_config.json gives {module!r} the rank {rank}, but its tensors are {down!r} and "
                f"{up!r}. Either the files are of two saves, or this is a grouped convolution."
            )
        alpha = self._setting(self.config.alpha_pattern, owner, self.config.lora_alpha)
        divisor = math.sqrt(rank) if self.config.use_rslora else rank
        scaling = scale * alpha / divisor
        return AdaptedLayer(
            down, up, scaling, is_embedding, parts.get("B.bias"), parts.get("magnitude_vector")
        )

    def _check_parts(self, module: str, parts: dict[str, Tensor], expected: set[str]) -> None:
        """Refuse a layer that lacks a part or has one too many. Only the bias is optional."""
        if self.config.use_dora:
            expected = expected | {"magnitude_vector"}
        given = parts.keys() - {"B.bias"}
        if given != expected:
            part = min(given ^ expected)
            verb = "has" if part in given else "lacks"
            raise self.refusal(f"it {verb} '{module}.lora_{part}', against its adapter_config.json")

    def _setting(self, patterns: dict[str, int] | dict[str, float], module: str, default: float) -> float:
        """A module's rank or alpha: that of the first pattern that matches its name, or the default."""
        for pattern, value in patterns.items():
            try:
                if re.match(rf"(.*\.)?({pattern})$", module):
                    return value
            except re.error as error:
                raise self.refusal(f"its pattern {pattern!r} is no regular expression: {error}") from None
        return default
