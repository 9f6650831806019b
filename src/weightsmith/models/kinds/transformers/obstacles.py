"""What stands in the way of an export. `init` asks too, with a model that has no weights."""

import inspect
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from weightsmith.errors import WeightsmithError
from weightsmith.models.kinds.base import NoSignatureError
from weightsmith.models.kinds.transformers import generation
from weightsmith.models.kinds.transformers.inputs import ModelInputs
from weightsmith.models.kinds.transformers.multimodal import media_beside_text, reads_prompts_both_ways
from weightsmith.models.kinds.transformers.signatures import (
    MERGED_DECODER,
    explaining_failure,
    keeps_other_state,
    refuse_prefix_decoder,
    task_signature,
)
from weightsmith.models.kinds.transformers.tasks import TASKS, Obstacles
from weightsmith.models.kinds.transformers.towers import has_two_towers
from weightsmith.models.merge_signature import split_signature
from weightsmith.models.placement import Placement
from weightsmith.models.value_flow import CallWatcher, TorchCall
from weightsmith.transforms.source_model import AdapterOutline

# These show a loop over tokens, one over chunks, and a last chunk that is padded only when it is not full.
_LENGTHS = (2, 3, 300, 1024)
# The parameters of `forward` that say where each token is in its document. Left out, they count as zeros.
_LAYOUT_INPUTS = ("bbox", "xpath_tags_seq")
# Functions of torch that the ONNX exporters can't translate. `polar` makes complex numbers.
_NOT_IN_ONNX = ("cummax", "polar")


def refuse_export(model: Any, inputs: ModelInputs, cache: bool) -> None:
    """Raise NoSignatureError if the graph would lack an input, a tower, or a cache that is expected."""
    _refuse_missing_layout(model)
    _refuse_missing_towers(model, inputs)
    refuse_prefix_decoder(model)
    if cache and keeps_other_state(model, inputs):
        raise NoSignatureError(
            f"{type(model).__name__} keeps other state than keys and values between its steps. "
            "Write `kind: {name: transformers, cache: false}` for a graph that takes the whole text."
        )


def find_obstacles(inputs: ModelInputs, adapters: Sequence[AdapterOutline], exports: bool) -> Obstacles:
    """Make the model on the meta device, and if it `exports`, take the steps that come before that."""
    try:
        model = inputs.loader.without_weights(adapters)
    except WeightsmithError as error:
        return Obstacles(to_loading=str(error))
    if not exports:
        return Obstacles()
    task = inputs.loader.task_of(model)
    conditions = _GuessedConditions()
    try:
        with (
            explaining_failure(model, task, inputs),
            torch.no_grad(),
            conditions,
            Placement("meta").for_any_inputs(),
        ):
            return _obstacles_to_export(model, inputs)
    except NoSignatureError as error:
        if conditions.last_call == "nonzero" and any(hasattr(each, "experts") for each in model.modules()):
            return Obstacles(
                to_export=f"{type(model).__name__} loops over the experts that its tokens choose, "
                "so a traced graph would fit one choice only."
            )
        # torch raises RuntimeError where code needs a tensor's values. That says nothing about a build.
        cause = error.__cause__
        needs_values = isinstance(cause, RuntimeError) or (conditions.has_guessed and cause is not None)
        if needs_values and task:
            return Obstacles()
        return Obstacles(to_export=str(error))
    except WeightsmithError as error:
        # Its tokenizer or processor can't be used, so no artifact could be checked.
        return Obstacles(to_loading=str(error))


def _obstacles_to_export(model: Any, inputs: ModelInputs) -> Obstacles:
    name = type(model).__name__
    _refuse_missing_layout(model)
    _refuse_missing_towers(model, inputs)
    has_other_state = keeps_other_state(model, inputs)
    if (has_other_state or generation.declares_other_state(model)) and _may_follow_the_length(model):
        return Obstacles(
            to_export=f"{name} has recurrent layers whose steps depend on the text's length, "
            "so a traced graph would fit one length only."
        )
    with _CallCounter() as counter:
        exported, _ = split_signature(task_signature(model, inputs, inputs.encoded, cache=True, merged=True))
    if not exported:
        return Obstacles(
            to_export=f"{name} is for none of the tasks whose inputs and outputs are known. "
            "Write `inputs` and `outputs` in the recipe."
        )
    if lacking := [each for each in _NOT_IN_ONNX if counter.calls[each]]:
        return Obstacles(to_export=f"{name} calls torch.{lacking[0]}, which the ONNX exporters lack.")
    if counter.calls["repeat_interleave"] and isinstance(exported, dict) and MERGED_DECODER in exported:
        # The TorchScript exporter can fail on that function, and no other one follows a merged decoder.
        return Obstacles(options={"merged": False})
    return Obstacles(options={"cache": False} if has_other_state else {})


def _refuse_missing_layout(model: Any) -> None:
    parameters = inspect.signature(model.forward).parameters
    for name in _LAYOUT_INPUTS:
        if name in parameters:
            raise NoSignatureError(
                f"{type(model).__name__} takes `{name}` with its text, and without that its graph would be "
                "blind to the document's layout. Write `inputs` and `outputs` in the recipe."
            )


def _refuse_missing_towers(model: Any, inputs: ModelInputs) -> None:
    media = media_beside_text(model)
    if not media or has_two_towers(model) or inputs.are_text_alone:
        return
    remedy = "Write `inputs` and `outputs` in the recipe"
    if task := _task_for_text_alone(model, inputs):
        remedy = f"For a graph of text alone, write `kind: {{name: transformers, task: {task}}}`"
    lacking = f"no {' or '.join(medium.part for medium in media)} part"
    if model.main_input_name != "input_ids":
        lacking = "no text"
    raise NoSignatureError(
        f"{type(model).__name__} takes {' and '.join(medium.name for medium in media)} with its text, and "
        f"its graph would have {lacking}. {remedy}."
    )


def _task_for_text_alone(model: Any, inputs: ModelInputs) -> str | None:
    if model.main_input_name != "input_ids" or reads_prompts_both_ways(model):
        return None
    if model.can_generate():
        return "text2text-generation" if model.config.is_encoder_decoder else "text-generation"
    task = inputs.loader.task_of(model)
    return task if task and TASKS[task].is_text else None


def _may_follow_the_length(model: Any) -> bool:
    """Whether texts of other lengths take other calls of torch. If they can't be counted, it may."""
    try:
        counts = (_count_calls(model, length) for length in _LENGTHS)
        first = next(counts)
        return any(count != first for count in counts)
    except RuntimeError:
        return True


def _count_calls(model: Any, length: int) -> int:
    tokens = torch.zeros((1, length), dtype=torch.long)
    with _CallCounter() as counter:
        model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
    return int(counter.calls.total())


class _CallCounter(CallWatcher):
    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()

    def handle(self, call: TorchCall) -> Any:
        self.calls[call.name] += 1
        return call.run()


class _GuessedConditions(CallWatcher):
    """Lets a model without weights get past its own checks of values: each of them finds nothing."""

    has_guessed = False
    # If the model fails for want of values, this is the function that needed them.
    last_call = ""

    def handle(self, call: TorchCall) -> Any:
        self.last_call = call.name
        if call.name in ("__bool__", "item") and call.args[0].is_meta and call.args[0].dtype == torch.bool:
            self.has_guessed = True
            return False
        return call.run()
