"""The private names of transformers that the kind needs, for which it has no public way.

A missing one is an error, and never switches something off in silence. tests/kinds/test_internals.py tries
each.
"""

from typing import Any

import transformers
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


def _attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise WeightsmithError(
            f"Weightsmith can't work with transformers {transformers.__version__}: it has no {name}. "
            "Install an earlier transformers, or a newer Weightsmith."
        ) from None
