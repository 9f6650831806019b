"""Reading a PEFT LoRA adapter, and refusing any variant that we can't merge exactly."""

import math
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from weightsmith.checkpoints.adapters import ADAPTER_CONFIG, adapter_files, read_adapter_config
from weightsmith.checkpoints.find import find_weights
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.schema.source import Adapter
from weightsmith.storage.urls import public_url
from weightsmith.tensors.tensor import Tensor
from weightsmith.transforms.source_model import AdapterOutline

USE_PEFT = "Merge it with peft's merge_and_unload, and use the result as the source."
# Settings that only choose layers, steer training or describe the adapter. Any other that is set is refused,
# because a later peft may add one that changes the arithmetic.
_HARMLESS_SETTINGS = frozenset(
    """revision peft_version inference_mode target_modules exclude_modules
    layers_to_transform layers_pattern lora_dropout bias lora_bias megatron_core qalora_group_size eva_config
    corda_config astra_config lora_ga_config loftq_config runtime_config
    ensure_weight_tying merge_weights""".split()  # noqa: SIM905
)
# The other initializations, such as PiSSA, take their first values out of the base weights.
_PLAIN_INITIALIZATIONS = ("gaussian", "eva", "orthogonal", "nora", "mica")
# Captures the module and the part, as `a.q_proj` and `A.weight` in `a.q_proj.lora_A.weight`.
_LORA_KEY = re.compile(
    r"(.+)\.lora_(A\.weight|B\.weight|B\.bias|embedding_A|embedding_B|magnitude_vector(?:\.weight)?)"
)
_TOKENS_SUFFIX = ".token_adapter.trainable_tokens_delta"
# What peft's wrappers add to the names of the tensors inside them.
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter)(?=\.|$)")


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
    target_parameters: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] = []
    task_type: str = ""
    base_model_name_or_path: str = ""
    auto_mapping: dict[str, Any] = {}


@dataclass(frozen=True)
class AdaptedLayer:
    """An adapter's tensors for one parameter, which gains `scaling × up @ down`."""

    down: Tensor
    up: Tensor
    rank: int
    alpha: float
    scaling: float
    is_embedding: bool
    bias: Tensor | None
    # DoRA's norm for each output.
    magnitude: Tensor | None


@dataclass(frozen=True)
class TrainedTokens:
    """Rows that replace those of an embedding, for `trainable_token_indices`."""

    indices: list[int]
    rows: Tensor


class OpenAdapter(ABC):
    """An adapter's tensors, by the modules that they are for."""

    def __init__(self, spec: Adapter, weights_file: Path) -> None:
        self.spec = spec
        self.name = public_url(spec.path)
        self.weights_file = weights_file
        self.config = LoraConfig()
        # Whole tensors that replace the base's, or are new, such as a classifier.
        self.saved: dict[str, Tensor] = {}
        # By the embedding's module.
        self.tokens: dict[str, TrainedTokens] = {}
        # The parts of each low-rank layer, by its module. Where peft has wrapped a module once for each of
        # several parameters, the inner wrappers' names end in `.base_layer`.
        self.parts: dict[str, dict[str, Tensor]] = {}

    @abstractmethod
    def layer(self, module: str, target: str, stacked: int = 1) -> AdaptedLayer:
        """One of `parts`. `target` is what the patterns match, and `stacked` counts a parameter's experts."""

    @property
    def outline(self) -> AdapterOutline:
        """What it says about the model that it was trained on."""
        class_name = str(self.config.auto_mapping.get("base_model_class") or "")
        shapes = {name: tensor.shape for name, tensor in self.saved.items()}
        rows = max((index + 1 for each in self.tokens.values() for index in each.indices), default=0)
        return AdapterOutline(self.config.task_type, class_name, shapes, rows)

    @property
    def is_for_transformers(self) -> bool:
        """Whether peft has recorded that its base comes from transformers."""
        library = str(self.config.auto_mapping.get("parent_library"))
        is_named = bool(self.config.task_type or self.config.base_model_name_or_path)
        return is_named or library.startswith("transformers")

    def refusal(self, cause: str) -> WeightsmithError:
        """The error to raise when the adapter can't be merged."""
        return cannot_merge(self.name, cause)

    def is_saved_module(self, name: str) -> bool:
        """Whether the tensor is in one of `modules_to_save`. peft matches any end of a module's name."""
        return any(f"{module}." in name for module in self.config.modules_to_save)

    def targets_parameter(self, name: str) -> bool:
        """Whether `target_parameters` names this parameter."""
        return any(f".{name}".endswith(f".{target}") for target in self.config.target_parameters)

    def _checked_config(self, settings: dict[str, Any], origin: str) -> LoraConfig:
        """peft's settings, unless they are those of a variant. `origin` says where they stand."""
        given = {key: value for key, value in settings.items() if value is not None}
        if given.get("peft_type", "LORA") != "LORA":
            raise self.refusal(f"its peft_type is {given['peft_type']!r}, not LORA. {USE_PEFT}")
        try:
            config = msgspec.convert(given, LoraConfig)
        except msgspec.ValidationError as error:
            raise self.refusal(f"its {origin} is not as peft writes it: {error}") from None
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


class LoraAdapter(OpenAdapter):
    """An opened and checked PEFT adapter. `path` is the local copy of the one that `spec` names."""

    def __init__(self, path: Path, spec: Adapter) -> None:
        self.config_file, weights_file = adapter_files(path)
        super().__init__(spec, weights_file)
        self.config = self._checked_config(read_adapter_config(self.config_file), ADAPTER_CONFIG)
        _, tensors = find_weights(open_checkpoint(weights_file), "")
        for key, tensor in tensors.items():
            self._add(key.removeprefix("base_model.model."), tensor)
        for module, parts in self.parts.items():
            self._check_parts(module, parts)

    def layer(self, module: str, target: str, stacked: int = 1) -> AdaptedLayer:
        parts = self.parts[module]
        is_embedding = "embedding_A" in parts
        prefix = "embedding_" if is_embedding else ""
        down = parts[f"{prefix}A"]
        up = parts[f"{prefix}B"]
        rank = int(self._setting(self.config.rank_pattern, target, self.config.r))
        if down.shape[:1] != (rank * stacked,) or up.shape[1:2] != (rank * stacked,) or len(down.shape) < 2:
            raise self.refusal(
                f"its adapter_config.json gives {target!r} the rank {rank}, but its tensors are {down!r} and "
                f"{up!r}. Either the files are of two saves, or this is a grouped convolution."
            )
        bias, magnitude = parts.get("B.bias"), parts.get("magnitude_vector")
        for part in (bias, magnitude):
            if part is not None and part.size != up.shape[0]:
                raise self.refusal(f"its magnitude or bias for {module!r} is {part!r}, which doesn't fit")
        alpha = self._setting(self.config.alpha_pattern, target, self.config.lora_alpha)
        divisor = math.sqrt(rank) if self.config.use_rslora else rank
        scaling = self.spec.scale * alpha / divisor
        return AdaptedLayer(down, up, rank, alpha, scaling, is_embedding, bias, magnitude)

    def _add(self, key: str, tensor: Tensor) -> None:
        if not tensor.size:
            raise self.refusal(
                f"its {key!r} is empty, as DeepSpeed ZeRO-3 leaves what it didn't gather. Save it again."
            )
        if match := _LORA_KEY.fullmatch(key):
            module = re.sub(r"\.base_layer(?=\.(?!base_layer))", "", match[1])
            self.parts.setdefault(module, {})[match[2].removesuffix(".weight")] = tensor
        elif re.search(r"(^|\.)lora_", key):
            raise self.refusal(f"its {key!r} belongs to a variant that we can't merge. {USE_PEFT}")
        elif key.endswith(_TOKENS_SUFFIX):
            module = key.removesuffix(_TOKENS_SUFFIX)
            self.tokens[module] = self._trained_tokens(module, tensor)
        # peft may save a wrapper's own state as well: a saved module's two copies, or the tokens' old rows.
        elif not re.search(r"\.(original_module|modules_to_save|trainable_tokens_\w+)(\.|$)", key):
            self.saved[without_wrappers(key)] = tensor

    def _trained_tokens(self, module: str, rows: Tensor) -> TrainedTokens:
        indices = self.config.trainable_token_indices
        if isinstance(indices, dict):
            # A head that is tied to a listed embedding is not listed itself.
            first = next(iter(indices.values()), [])
            indices = next((each for name, each in indices.items() if module.endswith(name)), first)
        if len(rows.shape) != 2 or rows.shape[0] != len(indices):
            raise self.refusal(f"its rows for {module!r} are {rows!r}, against its trainable_token_indices")
        return TrainedTokens(indices, rows)

    def _check_parts(self, module: str, parts: dict[str, Tensor]) -> None:
        """Refuse a layer that lacks a part or has one too many. Only the bias is optional."""
        expected = {"A", "B"}
        if "embedding_A" in parts or "embedding_B" in parts:
            expected = {"embedding_A", "embedding_B"}
        if self.config.use_dora:
            expected.add("magnitude_vector")
        given = parts.keys() - {"B.bias"}
        if given != expected:
            part = min(given ^ expected)
            verb = "has" if part in given else "lacks"
            raise self.refusal(f"it {verb} '{module}.lora_{part}', against its adapter_config.json")

    def _setting(self, patterns: dict[str, int] | dict[str, float], target: str, default: float) -> float:
        """A layer's rank or alpha: that of the first pattern that matches its name, or the default."""
        for pattern, value in patterns.items():
            try:
                if re.match(rf"(.*\.)?({pattern})$", target):
                    return value
            except re.error as error:
                raise self.refusal(f"its pattern {pattern!r} is no regular expression: {error}") from None
        return default


def cannot_merge(name: str, cause: str) -> WeightsmithError:
    """The error for the adapter of this name."""
    return WeightsmithError(f"source.lora: {name} can't be merged: {cause}")


def without_wrappers(name: str) -> str:
    """`a.q_proj.base_layer.bias` as `a.q_proj.bias`."""
    return _WRAPPERS.sub("", name)
