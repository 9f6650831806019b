"""The private names of transformers that the kind needs, for which it has no public way.

A missing one is an error, and never switches something off in silence. tests/kinds/test_internals.py tries
each.
"""

from typing import Any

import transformers
from transformers import conversion_mapping, core_model_loading
from transformers.models.auto import modeling_auto

from weightsmith.errors import WeightsmithError


def architecture_table(name: str) -> dict[str, str | tuple[str, ...]]:
    """The class or classes for each model type, in a table such as `MODEL_FOR_CTC`.

    The public mappings would import the module of every architecture that is looked at.
    """
    return dict(_attribute(modeling_auto, f"{name}_MAPPING_NAMES"))


def has_switchable_experts(model: Any) -> bool:
    """Whether it is a mixture of experts with several implementations to choose from."""
    return bool(_attribute(model, "_can_set_experts_implementation")())


def set_experts_implementation(model: Any, implementation: str) -> None:
    """Choose how the experts run.

    It is called before each forward pass, and the model's public method would walk all its modules.
    """
    # Setting a name that the library no longer reads would raise nothing.
    _attribute(model.config, "_experts_implementation")
    model.config._experts_implementation = implementation


def align_special_tokens(model: Any, tokenizer: Any) -> None:
    """Give the model's configurations the tokenizer's special tokens, as Trainer does before it trains."""
    # It imports peft, which only a model with an adapter needs.
    from transformers import trainer_utils

    _attribute(trainer_utils, "align_special_tokens")(model, tokenizer)


class ConversionRules:
    """The rules by which the library turns a checkpoint's tensors into one model's."""

    def __init__(self, model: Any) -> None:
        rules = _attribute(conversion_mapping, "get_model_conversion_mapping")(model)
        converter = _attribute(core_model_loading, "WeightConverter")
        self._renamings = [rule for rule in rules if not isinstance(rule, converter)]
        self._converters = [rule for rule in rules if isinstance(rule, converter)]
        self._prefix = model.base_model_prefix
        self._rename = _attribute(core_model_loading, "rename_source_key")
        # The key that sorts a checkpoint's names as the library does. That is the order of stacked experts.
        self.order = _attribute(core_model_loading, "dot_natural_key")

    def target_of(self, name: str, state: dict[str, Any]) -> tuple[str, Any, str | None]:
        """A stored tensor's name in `state`. If a converter takes it, also that and its matching pattern."""
        target, pattern = self._rename(name, self._renamings, self._converters, self._prefix, state)
        if target not in state and name in state:
            return name, None, None
        converters = (each for each in reversed(self._converters) if pattern in each.source_patterns)
        return target, next(converters, None), pattern

    def splits_a_weight(self) -> bool:
        """Whether a rule for one layer's `weight` makes several of it. Other rules take a whole layer."""
        return any(
            len(rule.target_patterns) > 1 and all(each.endswith(".weight") for each in rule.source_patterns)
            for rule in self._converters
        )

    def saved_name(self, name: str) -> str:
        """A parameter's name in a checkpoint like the one whose names `target_of` has been given."""
        used = [rule.reverse_transform() for rule in reversed(self._renamings) if rule.was_used()]
        return str(self._rename(name, used, [])[0])


def _attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise WeightsmithError(
            f"Weightsmith can't work with transformers {transformers.__version__}: it has no {name}. "
            "Install an earlier transformers, or a newer Weightsmith."
        ) from None
