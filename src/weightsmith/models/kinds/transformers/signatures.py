"""Each task's inputs and outputs, under the names that Optimum and transformers.js expect."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from msgspec.structs import replace

from weightsmith.errors import WeightsmithError
from weightsmith.models.inputs import Tensors, shape_at
from weightsmith.models.kinds.base import NoSignatureError
from weightsmith.models.kinds.transformers import generation
from weightsmith.models.kinds.transformers.decoder_inputs import PAST, Seq2SeqBatches
from weightsmith.models.kinds.transformers.inputs import ModelInputs
from weightsmith.models.kinds.transformers.multimodal import (
    float_outputs,
    media_beside_text,
    reads_prompts_both_ways,
)
from weightsmith.models.kinds.transformers.preprocessing import (
    BATCH,
    BATCH_SIZES,
    SEQUENCE,
    EncodedBatches,
    TextBatches,
)
from weightsmith.models.kinds.transformers.tasks import TASKS, Task
from weightsmith.models.kinds.transformers.towers import (
    PairedBatches,
    has_two_towers,
    is_embedding_or_similarity,
)
from weightsmith.models.merge_signature import ONLY_GRAPH, CheckOnlyGraph, Signature
from weightsmith.models.outputs import flatten
from weightsmith.schema.dims import DimSpec, example_sizes
from weightsmith.schema.kind import FROM_KIND
from weightsmith.schema.model import GraphSpec, Input, Output

# The names of axes.
_PAST_LENGTH = "past_sequence_length"
_TOTAL_LENGTH = "total_sequence_length"
_DECODER_LENGTH = "decoder_sequence_length"
_PAST_DECODER_LENGTH = "past_decoder_sequence_length"
_ENCODER_LENGTH = "encoder_sequence_length"
_PAST_ENCODER_LENGTH = "past_encoder_sequence_length"

MERGED_DECODER = "decoder_model_merged"
_LOGITS = {"logits": Output(at="logits", class_axis=-1)}

# From a model to the batches for its main input.
Encode = Callable[[Any], EncodedBatches]


def model_signature(model: Any, inputs: ModelInputs, encode: Encode, cache: bool, merged: bool) -> Signature:
    """The graphs of the model's task, and one for the checks of each tower that those leave out."""
    media = media_beside_text(model)
    try:
        signature = task_signature(model, inputs, encode, cache, merged)
    except NoSignatureError:
        if not media:
            raise
        # It can't do without its pictures or sounds.
        signature = {}
    graphs = dict(signature) if isinstance(signature, dict) else {ONLY_GRAPH: signature}
    if not media or (graphs and has_two_towers(model)):
        return signature
    if any(map(inputs.names_input_for, media)):
        # The recipe calls the model itself with them, which no graph of text does.
        graphs = {}
    for medium in media:
        try:
            graphs[medium.name] = inputs.prompts(model, medium).graph()
        except NoSignatureError:
            if not (graphs and (inputs.are_written or inputs.are_text_alone)):
                raise
    return graphs


def task_signature(model: Any, inputs: ModelInputs, encode: Encode, cache: bool, merged: bool) -> Signature:
    """The model's graph for its task, or for seq2seq its graphs.

    The model is run once, so that sizes such as its cache's need no knowledge of its architecture.
    """
    task = inputs.loader.task_of(model)
    with explaining_failure(model, task, inputs):
        return _signature(model, task, encode(model), cache, merged)


@contextmanager
def explaining_failure(model: Any, task: str | None, inputs: ModelInputs) -> Iterator[None]:
    """Turn the failure of a first call of the model into NoSignatureError."""
    try:
        yield
    except (NoSignatureError, MemoryError):
        raise
    except Exception as error:
        # A recipe with its own inputs needs no processor.
        if isinstance(error, WeightsmithError) and (inputs.has_samples or not inputs.are_written):
            raise
        problem = f"can't be run as other models for {task} are"
        if task is None:
            problem = "is for none of the tasks whose inputs are known"
        cause = " ".join(str(error).split())[:200]
        problem += f" ({type(error).__name__}: {cause})"
        if "NoneType" in cause and (further := _further_picture_inputs(model, inputs)):
            problem = f"takes {' and '.join(further)} from its image processor, and is given only the pixels"
        raise NoSignatureError(
            f"{type(model).__name__} {problem}. Write `inputs` and `outputs` in the recipe."
        ) from error


def _further_picture_inputs(model: Any, inputs: ModelInputs) -> list[str]:
    """What the model takes from its image processor besides the pixels."""
    parameters = inspect.signature(model.forward).parameters
    if "pixel_values" not in parameters:
        return []
    try:
        given = getattr(inputs.loader.image_processor, "model_input_names", ())
    except WeightsmithError:
        return []
    return [name for name in given if name in parameters and name != "pixel_values"]


def _signature(model: Any, task: str | None, encoded: EncodedBatches, cache: bool, merged: bool) -> Signature:
    if task and TASKS[task].generates and model.config.is_encoder_decoder:
        return _seq2seq(model, encoded, cache, merged)
    refuse_prefix_decoder(model)
    if isinstance(encoded, TextBatches) and _is_decoder(model, task):
        return _decoder(model, encoded, cache)
    return _single_call(model, TASKS[task] if task else None, encoded)


def keeps_other_state(model: Any, inputs: ModelInputs) -> bool:
    """Whether it is a decoder that needs more than keys and values to go on from its last step."""
    task = inputs.loader.task_of(model)
    if not _is_decoder(model, task) or model.main_input_name != "input_ids":
        return False
    with explaining_failure(model, task, inputs), torch.no_grad():
        return generation.plain_cache(model, _example(inputs.encoded(model))) is None


def refuse_prefix_decoder(model: Any) -> None:
    """Raise for a decoder whose steps on text alone would not be those that its owner's prompts get."""
    if reads_prompts_both_ways(model):
        raise NoSignatureError(
            f"{type(model).__name__} reads its prompt in both directions, and a decoder's graph would not. "
            "Write `inputs` and `outputs` in the recipe."
        )


def _is_decoder(model: Any, task: str | None) -> bool:
    generates = task is not None and TASKS[task].generates and model.can_generate()
    return generates and not model.config.is_encoder_decoder


def _single_call(model: Any, task: Task | None, encoded: EncodedBatches) -> Signature:
    """The graph of a model that gives its answer in one forward pass."""
    result = float_outputs(model(**_example(encoded)))
    if not result:
        raise ValueError("it returns no tensor")
    inputs = encoded.inputs()
    if not _takes_batches(model, encoded):
        inputs = {name: replace(spec, shape=(1, *spec.axes[1:])) for name, spec in inputs.items()}
    if outputs := _outputs(model, task, result, isinstance(encoded, PairedBatches)):
        return GraphSpec(inputs, None, encoded.dims(), outputs)
    # Its consumers may need other inputs and outputs, but a weights file can be compared on these.
    outputs = {name: Output(at=name) for name in result}
    return {ONLY_GRAPH: CheckOnlyGraph(inputs, None, encoded.dims(), outputs)}


def _outputs(model: Any, task: Task | None, result: Tensors, is_paired: bool) -> dict[str, Output]:
    """The outputs that its consumers read. None are known if it has no known task, and is no tower."""
    if is_paired:
        return {name: Output(at=name) for name in result if is_embedding_or_similarity(name)}
    if task is None:
        is_projected = any(map(is_embedding_or_similarity, result))
        return {name: Output(at=name) for name in result if is_projected}
    names = [name for name in task.outputs if name in result]
    # A tower without a projection gives its embedding under this name.
    if names == ["last_hidden_state"] and "pooler_output" in result and model.config.base_config_key:
        names.append("pooler_output")
    outputs = {name: Output(at=name) for name in names}
    if names:
        # A class for each pixel comes before the height and the width.
        class_axis = 1 if task.class_axis is not None and result[names[0]].ndim == 4 else task.class_axis
        outputs[names[0]] = Output(at=names[0], class_axis=class_axis)
    return outputs


def _takes_batches(model: Any, encoded: EncodedBatches) -> bool:
    """A decoder that classifies finds its last token by the padding, so without one it takes one text."""
    if not isinstance(encoded, TextBatches):
        return True
    if getattr(model.config.get_text_config(), "pad_token_id", None) is not None:
        return True
    try:
        model(**_example(encoded, batch_size=2))
    except ValueError:
        return False
    return True


def _decoder(model: Any, texts: TextBatches, cache: bool) -> GraphSpec:
    """The graph of one step of a decoder-only model. One with other state takes the whole text."""
    inputs = texts.inputs()
    present = generation.plain_cache(model, _example(texts)) if cache else None
    if present is not None:
        inputs["attention_mask"] = _token_input(_TOTAL_LENGTH)
    if "position_ids" in inspect.signature(model.forward).parameters:
        inputs["position_ids"] = _token_input(SEQUENCE)
    if present is None:
        # This raises for a model that can't be called so.
        generation.decode(model, **_example(texts))
        return GraphSpec(inputs, generation.DECODE, texts.dims(), _LOGITS)
    inputs[PAST] = Input(list_=tuple(_layer_input(layer, _PAST_LENGTH) for layer in present))
    dims = _step_sizes(SEQUENCE, _PAST_LENGTH, min(7, texts.longest // 3), texts.longest)
    dims[_TOTAL_LENGTH] = f"{_PAST_LENGTH} + {SEQUENCE}"
    return GraphSpec(inputs, generation.DECODE, dims, _LOGITS | _cache_outputs(present))


def _seq2seq(model: Any, encoded: EncodedBatches, cache: bool, merged: bool) -> dict[str, GraphSpec]:
    """A seq2seq model's graphs. The encoder feeds the decoders."""
    batches = Seq2SeqBatches(lambda: model, encoded)
    _, length, width = batches.shapes([0])["encoder_hidden_states"]
    # With no dynamic axis but the batch, the encoder always gives the same number of states.
    length_varies = len(encoded.dims()) > 1
    encoder_axis = _ENCODER_LENGTH if length_varies else length
    inputs = {
        "input_ids": _token_input(_DECODER_LENGTH),
        "encoder_hidden_states": Input((BATCH, encoder_axis, width), data=FROM_KIND),
    }
    if isinstance(encoded, TextBatches):
        inputs["encoder_attention_mask"] = _token_input(_ENCODER_LENGTH)
    dims = _seq2seq_sizes(model, encoded, length, length_varies)
    example = batches.make([0], {"input_ids": (1, 1), "encoder_hidden_states": (1, length, width)})
    present = generation.decode_with_encoder(model, **{name: example[name] for name in inputs})["present"]

    def decoder(more_inputs: dict[str, Input], more_outputs: dict[str, Output]) -> GraphSpec:
        return GraphSpec(inputs | more_inputs, generation.DECODE_WITH_ENCODER, dims, _LOGITS | more_outputs)

    graphs = {}
    cache_outputs = _cache_outputs(present)
    if not cache:
        graphs["decoder_model"] = decoder({}, {})
    elif merged:
        past = _seq2seq_cache_input(present, _PAST_ENCODER_LENGTH)
        flag = Input((1,), "bool", data=FROM_KIND)
        graphs[MERGED_DECODER] = decoder({PAST: past, "use_cache_branch": flag}, cache_outputs)
    else:
        # The first step takes no cache. The later ones return only the part of it that grows.
        first = {
            name: replace(output, feeds=f"decoder_with_past_model.{output.feeds}")
            for name, output in cache_outputs.items()
        }
        later = {name: output for name, output in cache_outputs.items() if ".decoder." in name}
        past = _seq2seq_cache_input(present, encoder_axis)
        graphs["decoder_model"] = decoder({}, first)
        graphs["decoder_with_past_model"] = decoder({PAST: past}, later)
    fed = tuple(f"{name}.encoder_hidden_states" for name in graphs)
    states = {"last_hidden_state": Output(at="last_hidden_state", feeds=fed)}
    graphs["encoder_model"] = GraphSpec(encoded.inputs(), generation.ENCODE, encoded.dims(), states)
    return graphs


def _seq2seq_sizes(
    model: Any, encoded: EncodedBatches, length: int, length_varies: bool
) -> dict[str, DimSpec]:
    """The sizes to check a seq2seq decoder at. `length` is how many states the encoder gave for a sample."""
    config = model.config.get_text_config(decoder=True)
    longest = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", 64)
    dims = _step_sizes(_DECODER_LENGTH, _PAST_DECODER_LENGTH, 1, longest)
    if isinstance(encoded, TextBatches):
        lengths = encoded.checked_lengths()
    else:
        lengths = (length, length // 2 + 1, length + 3)
    dims[_ENCODER_LENGTH] = lengths
    # The first step has an empty cache, and the later ones have all the encoder's states in it.
    cached_lengths = lengths[1:] if length_varies else (length, length)
    dims[_PAST_ENCODER_LENGTH] = (0, *cached_lengths)
    return dims


def _step_sizes(new_axis: str, past_axis: str, prompt: int, longest: int) -> dict[str, DimSpec]:
    """Sizes for a prompt with an empty cache, one token after a few, and many after many.

    The last is the one that is traced.
    """
    third = max(longest // 3, 2)
    return {
        BATCH: BATCH_SIZES,
        new_axis: (max(prompt, 1), 1, min(11, third)),
        past_axis: (0, min(5, third), min(21, third)),
    }


def _example(encoded: EncodedBatches, batch_size: int = 1) -> Tensors:
    sizes = example_sizes(encoded.dims()) | {BATCH: batch_size}
    shapes = {name: shape_at(spec, sizes) for name, spec in encoded.inputs().items()}
    tensors = encoded.make([row % encoded.count for row in range(batch_size)], shapes)
    return {name: tensors[name] for name in shapes}


def _token_input(length_axis: str) -> Input:
    """An input with an integer for each token, such as its id, position or mask."""
    return Input((BATCH, length_axis), "int64", data=FROM_KIND)


def _layer_input(layer: Tensors, length_axis: int | str) -> Input:
    """The input for one layer's key and value, shaped as the model returned them."""
    inputs = {}
    for name, tensor in layer.items():
        _, heads, _, width = tensor.shape
        inputs[name] = Input((BATCH, heads, length_axis, width), data=FROM_KIND)
    return Input(dict_=inputs)


def _seq2seq_cache_input(present: generation.Past, encoder_axis: int | str) -> Input:
    layers = []
    for layer in present:
        parts = {
            "decoder": _layer_input(layer["decoder"], _PAST_DECODER_LENGTH),
            "encoder": _layer_input(layer["encoder"], encoder_axis),
        }
        layers.append(Input(dict_=parts))
    return Input(list_=tuple(layers))


def _cache_outputs(present: generation.Past) -> dict[str, Output]:
    """An output for each tensor of the cache, which feeds the same input of the next step."""
    return {
        f"present.{path}": Output(at=f"present/{path.replace('.', '/')}", feeds=f"{PAST}.{path}")
        for path, _ in flatten(present)
    }
