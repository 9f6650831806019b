"""The building blocks for declaring keys: the base class, descriptions, and special kinds of values."""

from typing import Annotated, Any

import msgspec


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A typed mapping. `__post_init__` may raise ValueError to refuse a combination of keys."""


def doc(description: str, **limits: Any) -> msgspec.Meta:
    """Describe a key for editors, with optional limits (`ge`, `gt`, `le`, `lt`, `min_length`)."""
    return msgspec.Meta(description=description, **limits)


def child_key(key: str, name: object) -> str:
    """The dotted key of `name` inside `key`, as messages show it. The top level's key is empty."""
    if not key:
        return str(name)
    return f"{key}.{name}"


def kind(name: str) -> msgspec.Meta:
    """Mark a type as a path, a size or another kind of value that `conform` reads in its own way."""
    return msgspec.Meta(extra={"kind": name})


# A path relative to the project, a glob of them, or a URL.
FilePath = Annotated[str, kind("path")]
# Bytes, written as a number or like `50MB`.
Size = Annotated[int, kind("size")]
# A dtype's name; `fp16`, `half` and `torch.float16` all become `float16`.
DTYPE = kind("dtype")
# A name or an expression in a shape. One without any name becomes its value.
AXIS = kind("axis")
# A mapping whose order means nothing, so it is sorted.
UNORDERED = kind("unordered")
# `_target_` and its arguments.
Target = Annotated[dict[str, Any], kind("target")]
# The keys of a target that say how it is called, and are not passed to it.
RESERVED_ARGUMENTS = ("_target_", "_args_", "_partial_", "_recursive_", "_convert_")
# The key of a step of `prepare` that names a method, beside its arguments.
METHOD = "_method_"
# `{_model_: PATH}` among a step's arguments stands for a submodule, and with `.` for the model.
MODEL = "_model_"
# The key of a step that names the argument which is the model from then on.
RESULT = "_result_"
# A method's name, or a mapping with `_method_` or `_target_` and the arguments.
Step = Annotated[str | dict[str, Any], kind("step")]
# Samples: a .npy or .npz path, the keys of `Images` or `Audio`, or a target that returns an array.
Data = Annotated[str | dict[str, Any], kind("data")]
