"""Each task's inputs and outputs, under the names that Optimum and transformers.js expect."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from weightsmith.errors import WeightsmithError
from weightsmith.models.inputs import Tensors, shape_at
from weightsmith.models.kinds.base import NoSignatureError
from weightsmith.models.kinds.transformers import generation
from weightsmith.models.kinds.transformers.decoder_inputs import PAST, Translations
from weightsmith.models.kinds.transformers.preprocessing import BATCH, BATCH_SIZES, SEQUENCE, Encoded, Texts
from weightsmith.models.kinds.transformers.tasks import TASKS, Task
from weightsmith.models.outputs import flatten
from weightsmith.schema.dims import DimSpec, example_sizes
from weightsmith.schema.kind import FROM_KIND
from weightsmith.schema.model import GraphSpec, Input, Output

_PAST_LENGTH, _TOTAL_LENGTH = "past_sequence_length", "total_sequence_length"
_ENCODER_LENGTH, _CACHED_LENGTH = "encoder_sequence_length", "past_encoder_sequence_length"
_LOGITS = {"logits": Output(at="logits", class_axis=-1)}


def signature(
    model: Any, task: str, encoded: Encoded, cache: bool, merged: bool
) -> GraphSpec | dict[str, GraphSpec]:
    """The model is run once, so that sizes such as its cache's need no knowledge of its architecture."""
    if TASKS[task].generates and model.config.is_encoder_decoder:
        return _seq2seq(model, encoded, cache, merged)
    if TASKS[task].generates and model.can_generate() and isinstance(encoded, Texts):
        if cache and not generation.has_plain_cache(model):
            raise NoSignatureError(
                f"{type(model).__name__} keeps other state than keys and values between its steps. "
                "Write `kind: {name: transformers, cache: false}` for a graph that takes the whole text."
            )
        return _decoder(model, encoded, cache)
    return _one_call(model, TASKS[task], encoded)


@contextmanager
def trying(model: Any, task: str) -> Iterator[None]:
    try:
        yield
    except (WeightsmithError, MemoryError):
        raise
    except Exception as error:
        raise NoSignatureError(
            f"{type(model).__name__} can't be run as other models for {task} are "
            f"({type(error).__name__}: {str(error)[:200]}). Write `inputs` and `outputs` in the recipe."
        ) from error


def _example(encoded: Encoded, rows: int = 1) -> Tensors:
    sizes = example_sizes(encoded.dims()) | {BATCH: rows}
    shapes = {name: shape_at(each, sizes) for name, each in encoded.inputs().items()}
    made = encoded.make([row % encoded.count for row in range(rows)], shapes)
    return {name: made[name] for name in shapes}


def _one_call(model: Any, task: Task, encoded: Encoded) -> GraphSpec:
    inputs, result = encoded.inputs(), model(**_example(encoded))
    if absent := [name for name in task.outputs if name not in result]:
        raise ValueError(f"it returns no {absent[0]}")
    if isinstance(encoded, Texts) and getattr(model.config.get_text_config(), "pad_token_id", None) is None:
        try:
            model(**_example(encoded, rows=2))
        except ValueError:
            # A decoder that classifies finds its last token by the padding, or else takes one text.
            inputs = {name: replace(each, shape=(1, *each.axes[1:])) for name, each in inputs.items()}
    outputs = {name: Output(at=name) for name in task.outputs}
    outputs[task.outputs[0]] = Output(at=task.outputs[0], class_axis=task.class_axis)
    return GraphSpec(inputs, None, encoded.dims(), outputs)


def _decoder(model: Any, texts: Texts, cache: bool) -> GraphSpec:
    inputs, parameters = texts.inputs(), inspect.signature(model.forward).parameters
    if not cache:
        inputs |= {"position_ids": _ids(SEQUENCE)} if "position_ids" in parameters else {}
        generation.decode(model, **_example(texts))
        return GraphSpec(inputs, generation.DECODE, texts.dims(), _LOGITS)
    present = generation.decode(model, **_example(texts), past_key_values=[])["present"]
    inputs["attention_mask"] = _ids(_TOTAL_LENGTH)
    inputs |= {"position_ids": _ids(SEQUENCE)} if "position_ids" in parameters else {}
    inputs[PAST] = _past(present, lambda place: _PAST_LENGTH)
    dims = _step_sizes(SEQUENCE, _PAST_LENGTH, min(7, texts.longest // 3), texts.longest)
    dims[_TOTAL_LENGTH] = f"{_PAST_LENGTH} + {SEQUENCE}"
    return GraphSpec(inputs, generation.DECODE, dims, _LOGITS | _present(present, lambda place: True))


def _seq2seq(model: Any, encoded: Encoded, cache: bool, merged: bool) -> dict[str, GraphSpec]:
    """The decoders come first, since the first graph gives the classes."""
    _, length, width = Translations(lambda: model, encoded).shapes([0])["encoder_hidden_states"]
    varies = len(encoded.dims()) > 1
    encoder_axis = _ENCODER_LENGTH if varies else length
    lengths = (
        encoded.dims()[SEQUENCE] if isinstance(encoded, Texts) else (length, length // 2 + 1, length + 3)
    )
    assert isinstance(lengths, tuple)
    inputs = {
        "input_ids": _ids("decoder_sequence_length"),
        "encoder_hidden_states": Input((BATCH, encoder_axis, width), data=FROM_KIND),
    }
    inputs |= {"encoder_attention_mask": _ids(_ENCODER_LENGTH)} if isinstance(encoded, Texts) else {}
    config = model.config.get_text_config(decoder=True)
    longest = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", 64)
    dims = _step_sizes("decoder_sequence_length", "past_decoder_sequence_length", 1, longest)
    dims |= {_ENCODER_LENGTH: lengths, _CACHED_LENGTH: (0, *(lengths[1:] if varies else (length, length)))}
    shapes = {"input_ids": (1, 1), "encoder_hidden_states": (1, length, width)}
    example = Translations(lambda: model, encoded).make([0], shapes)
    present = generation.decode_with_encoder(model, **{name: example[name] for name in inputs})["present"]

    def graph(more: dict[str, Input], outputs: dict[str, Output]) -> GraphSpec:
        return GraphSpec(inputs | more, generation.DECODE_WITH_ENCODER, dims, _LOGITS | outputs)

    def past(cached: int | str) -> dict[str, Input]:
        return {
            PAST: _past(
                present, lambda place: cached if "encoder" in place else "past_decoder_sequence_length"
            )
        }

    if not cache:
        graphs = {"decoder_model": graph({}, {})}
    elif merged:
        flag = {"use_cache_branch": Input((1,), "bool", data=FROM_KIND)}
        graphs = {
            "decoder_model_merged": graph(past(_CACHED_LENGTH) | flag, _present(present, lambda _: True))
        }
    else:
        fed = _present(present, lambda place: "decoder" in place)
        graphs = {
            "decoder_model": graph({}, _present(present, lambda _: False)),
            "decoder_with_past_model": graph(past(encoder_axis), {n: o for n, o in fed.items() if o.feeds}),
        }
    states = {"last_hidden_state": Output(at="last_hidden_state")}
    return graphs | {"encoder_model": GraphSpec(encoded.inputs(), generation.ENCODE, encoded.dims(), states)}


def _ids(length: str) -> Input:
    return Input((BATCH, length), "int64", data=FROM_KIND)


def _step_sizes(new: str, past: str, prompt: int, longest: int) -> dict[str, DimSpec]:
    """A prompt with an empty cache, one token after a few, and many after many. The last is traced."""
    third = max(longest // 3, 2)
    return {
        BATCH: BATCH_SIZES,
        new: (max(prompt, 1), 1, min(11, third)),
        past: (0, min(5, third), min(21, third)),
    }


def _past(present: Any, length: Callable[[str], int | str], place: str = "") -> Input:
    """Inputs like the cache that the model returned."""
    if isinstance(present, list):
        return Input(list_=tuple(_past(layer, length) for layer in present))
    if isinstance(present, dict):
        return Input(dict_={key: _past(each, length, f"{place}.{key}") for key, each in present.items()})
    _, heads, _, width = present.shape
    return Input((BATCH, heads, length(place), width), data=FROM_KIND)


def _present(present: Any, is_fed: Callable[[str], bool]) -> dict[str, Output]:
    return {
        f"present.{place}": Output(
            at=f"present/{place.replace('.', '/')}", feeds=f"{PAST}.{place}" if is_fed(place) else None
        )
        for place, _ in flatten(present)
    }
