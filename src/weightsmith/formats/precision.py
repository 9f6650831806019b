"""Which key of which format gives a precision. `int8` is no dtype, and `float16` is no quantization."""

import re
from typing import Any, get_args

from msgspec import inspect as types

from weightsmith.errors import listing
from weightsmith.formats.registry import BUILT_IN, format_class
from weightsmith.schema.artifact import FloatDType
from weightsmith.schema.conform import describe, dtype_name

_FLOAT_DTYPES = get_args(get_args(FloatDType)[0])
# The values of `quantize` whose names don't say how wide their weights are.
_MODES = {"dynamic": "int8", "static": "int8"}
# What is suggested for a width, of several values: these need no further tools.
_USUAL = ("q4_0", "q5_0", "q8_0")
# What a recipe must have for each format that quantizes.
_NEEDS = {
    "native": "`kind: transformers`",
    "onnx": "`model` and `inputs`, or a `kind`",
    "gguf": "`kind: transformers`, for a language model",
}


def is_precision(word: str) -> bool:
    """Whether a word names a floating dtype or a quantized type, in any of the usual spellings."""
    return dtype_name(word) in _FLOAT_DTYPES or (word not in _MODES and _quantized_type(word) is not None)


def keys_for(format_name: str, word: str) -> list[tuple[str, str]]:
    """Each key and value that gives an artifact of this format the precision that `word` names."""
    if dtype_name(word) in _FLOAT_DTYPES:
        return [("dtype", dtype_name(word))]
    offered = _quantize_values(format_name)
    if word.lower() in offered:
        return [("quantize", word.lower())]
    wanted = _quantized_type(word)
    same = [value for value in offered if wanted and _quantized_type(value) == wanted]
    return [("quantize", value) for value in sorted(same, key=lambda value: value not in _USUAL)]


def precision_advice(format_name: str, key: str, word: str) -> str | None:
    """What to write in place of `key: word`, which the format has refused. None if that is no precision."""
    if not is_precision(word) and word not in _MODES:
        return None
    if choices := keys_for(format_name, word):
        written = " or ".join(f"`{name}: {value}`" for name, value in choices[:2])
        return f"'{word}' is not allowed here. In place of `{key}`, format {format_name} takes {written}."
    if offered := _quantize_values(format_name):
        advice = f"format {format_name} has no {word}. Its `quantize` takes {listing(offered, 24)}."
    else:
        advice = f"format {format_name} can't quantize, and `dtype` takes {', '.join(_FLOAT_DTYPES)}."
    return advice + _formats_that_quantize(word)


def format_advice(word: str) -> str:
    """What to write in place of `format: word`, where that names a precision."""
    advice = f"'{word}' is a precision, and not a format."
    if dtype_name(word) in _FLOAT_DTYPES:
        return f"{advice} Write, for example: {{format: safetensors, dtype: {dtype_name(word)}}}"
    return advice + _formats_that_quantize(word)


def _formats_that_quantize(word: str) -> str:
    """Lines with the artifacts that give a quantized type: that very one, or else one of its width."""
    advice = ""
    others = [name for name in BUILT_IN if ("quantize", word.lower()) in keys_for(name, word)]
    if not others or word.lower() == _quantized_type(word):
        others = [name for name in BUILT_IN if keys_for(name, word)]
    if others:
        advice += f" For {word}, write:"
    for name in others:
        advice += f"\n  {{format: {name}, quantize: {keys_for(name, word)[0][1]}}}"
        if name in _NEEDS:
            advice += f" in a recipe with {_NEEDS[name]}"
    return advice


def _quantized_type(word: str) -> str | None:
    """`int8` for qint8, q8_0, 8bit or w8a16, and so on for each width, or `fp8`."""
    name = dtype_name(_MODES.get(word, word))
    if re.fullmatch(r"(fp|f|float)8(_\w+)?|e4m3\w*|e5m2", name):
        return "fp8"
    if match := re.fullmatch(r"(?:q?u?int|i|iq|q|nf|w)([2-8])(?:_\w+|a\d+)?|([2-8])(?:[-_]?bits?)?", name):
        return f"int{match[1] or match[2]}"
    return None


def _quantize_values(format_name: str) -> list[str]:
    """The values that the format's `quantize` takes, if it has that key."""
    options: Any = describe(format_class(format_name).options_type)
    return [value for field in options.fields if field.name == "quantize" for value in _literals(field.type)]


def _literals(node: types.Type) -> list[str]:
    if isinstance(node, types.Metadata):
        return _literals(node.type)
    if isinstance(node, types.UnionType):
        return [value for member in node.types for value in _literals(member)]
    if isinstance(node, types.LiteralType):
        return [str(value) for value in node.values]
    return []
