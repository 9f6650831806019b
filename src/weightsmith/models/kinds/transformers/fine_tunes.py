"""The model that adapters were trained on: its class, vocabulary, labels and special tokens.

An adapter's folder has no config.json, so what the fine-tune changed there follows from the tensors that it
brings and from its tokenizer. The library makes each change itself, on a model without values.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace

from weightsmith.errors import WeightsmithError, listing
from weightsmith.models.kinds.transformers import files, internals
from weightsmith.models.kinds.transformers.conversions import stored_pieces
from weightsmith.models.kinds.transformers.loading import PretrainedLoader, in_base_model, set_tied
from weightsmith.models.layout import layout_of
from weightsmith.transforms.source_model import AdapterOutline, ModelLayout, Shape


def fine_tuned_layout(
    loader: PretrainedLoader, stored: Mapping[str, Shape], adapters: Sequence[AdapterOutline], tokenizer: Any
) -> ModelLayout:
    """The layout of the base in `loader` after the adapters. `tokenizer` is theirs, or None."""
    config = loader.config()
    original = _settings(config)
    base_class = loader.model_class(config)
    saved = {name: shape for adapter in adapters for name, shape in adapter.saved.items()}
    model_class = loader.class_of_fine_tune(base_class, config, adapters)
    if model_class is None:
        model_class = _class_for_tensors(base_class, loader.classes_by_task(config), config, saved, stored)
    if config.architectures or model_class is not base_class:
        config.architectures = [model_class.__name__]
    model = _with_outputs(_without_values(model_class, config), saved)
    if (strays := _without_place(model, saved, stored)) and not loader.has_task:
        raise WeightsmithError(
            f"source.lora: the adapter has {listing(strays, 3)}, which {model_class.__name__} has no place "
            "for. Say what it was trained as: with kind.task, or `kind.config: {architectures: [CLASS]}`."
        )
    buffers = {name: each.shape for name, each in model.named_buffers()}
    _fit_vocabulary(model, saved, max(adapter.token_rows for adapter in adapters))

    changes = {}
    if tokenizer is not None:
        _require_rows(model, tokenizer)
        changes[files.GENERATION_CONFIG] = _align_tokens(model, tokenizer, loader)
    settings = _settings(model.config)
    changes[files.CONFIG] = _differences(original, settings)
    if "id2label" in changes[files.CONFIG]:
        changes[files.CONFIG]["label2id"] = settings["label2id"]

    layout = layout_of(model, stored)
    pieces, unused = stored_pieces(model, stored)
    # The heads of other tasks: the base's, and the adapter's if the recipe asks for a model without it.
    heads = strays
    if model_class.__name__ not in (original.get("architectures") or ()):
        heads += sorted(set(unused) - set(in_base_model(model, unused)))
    return replace(
        layout,
        pieces=pieces,
        prefix=model.base_model_prefix,
        unused=heads,
        padded=[name for name, each in model.named_buffers() if each.shape != buffers[name]],
        changes={file: values for file, values in changes.items() if values},
        untying=_untying(model) if layout.ties else None,
    )


def _without_values(model_class: Any, config: Any) -> Any:
    with torch.device("meta"):
        model = model_class(copy.deepcopy(config))
    model.tie_weights()
    return model


def _saved_shape(model: Any, name: str, saved: Mapping[str, Shape]) -> Shape | None:
    """The shape in which an adapter brings this parameter, with or without the prefix of the model's body."""
    prefix = f"{model.base_model_prefix}."
    return saved.get(name) or saved.get(prefix + name) or saved.get(name.removeprefix(prefix))


def _misfits(model: Any, saved: Mapping[str, Shape]) -> dict[str, Shape]:
    """The parameters that an adapter brings in another shape than the model's, with that shape."""
    shapes = {
        name: (_saved_shape(model, name, saved), each.shape) for name, each in model.state_dict().items()
    }
    return {name: new for name, (new, old) in shapes.items() if new and new != old}


def _without_place(model: Any, saved: Mapping[str, Shape], stored: Mapping[str, Shape]) -> list[str]:
    """The adapter's tensors that are neither the model's nor, under an older name, the base's."""
    prefix = f"{model.base_model_prefix}."
    known = {name.removeprefix(prefix) for name in (*model.state_dict(), *stored)}
    return [name for name in saved if name.removeprefix(prefix) not in known]


def _class_for_tensors(
    base_class: Any,
    classes: dict[str, Any],
    config: Any,
    saved: Mapping[str, Shape],
    stored: Mapping[str, Shape],
) -> Any:
    """For adapters that name no task: the base's class if their tensors fit it, or else the one they fit."""
    base = _without_values(base_class, config)
    _fit_vocabulary(base, saved, 0)
    if not (_without_place(base, saved, stored) or _misfits(base, saved)):
        return base_class
    fitting = {}
    for task, model_class in classes.items():
        model = _with_outputs(_without_values(model_class, config), saved)
        _fit_vocabulary(model, saved, 0)
        if not (_without_place(model, saved, {}) or _misfits(model, saved)):
            fitting[task] = model_class
    if len(set(fitting.values())) > 1:
        raise WeightsmithError(
            f"source.lora: the adapter doesn't say what it was trained for, and its head fits "
            f"{listing(fitting)}. Choose one: `kind: {{name: transformers, task: TASK}}`."
        )
    return next(iter(fitting.values()), base_class)


def _with_outputs(model: Any, saved: Mapping[str, Shape]) -> Any:
    """The model with as many outputs as the adapter's head has. A detector has one more than its labels."""
    misfits = _misfits(model, saved)
    # Without token embeddings, the vocabulary is that of the outputs, as in speech recognition.
    keys = ["num_labels"] if _token_embeddings(model) is not None else ["num_labels", "vocab_size"]
    for name, shape in misfits.items():
        for key in keys:
            spare = model.state_dict()[name].shape[0] - (getattr(model.config, key, None) or 0)
            if spare not in (0, 1):
                continue
            config = copy.deepcopy(model.config)
            setattr(config, key, shape[0] - spare)
            if (
                config.num_labels == 1
                and getattr(config, "problem_type", "") == "single_label_classification"
            ):
                config.problem_type = None
            other = _without_values(type(model), config)
            if len(_misfits(other, saved)) < len(misfits):
                return other
    return model


def _fit_vocabulary(model: Any, saved: Mapping[str, Shape], token_rows: int) -> None:
    """Resize the token embeddings to those that the adapters bring."""
    embeddings = _token_embeddings(model)
    if embeddings is None:
        return
    tables = {id(embeddings), id(getattr(model.get_output_embeddings(), "weight", None))}
    parameters = model.named_parameters(remove_duplicate=False)
    names = [name for name, each in parameters if id(each) in tables and each.shape == embeddings.shape]
    shapes = filter(None, (_saved_shape(model, name, saved) for name in names))
    rows = max(next(shapes, embeddings.shape)[0], token_rows)
    if rows != embeddings.shape[0]:
        with torch.device("meta"):
            model.resize_token_embeddings(rows, mean_resizing=False)


def _token_embeddings(model: Any) -> torch.Tensor | None:
    try:
        layer = model.get_input_embeddings()
    except NotImplementedError:
        return None
    return layer.weight if isinstance(layer, torch.nn.Embedding) else None


def _require_rows(model: Any, tokenizer: Any) -> None:
    """Refuse a tokenizer with tokens that the model has no embedding for."""
    embeddings = _token_embeddings(model)
    if embeddings is None:
        return
    rows = embeddings.shape[0]
    # Some published tokenizers have a token that their model never takes, such as one for padding.
    used = (tokenizer.eos_token_id, tokenizer.bos_token_id)
    beyond = [token for token, index in tokenizer.get_vocab().items() if index >= rows]
    if any(index is not None and index >= rows for index in used) or len(beyond) > 1:
        raise WeightsmithError(
            f"source.lora: the adapter's tokenizer has {len(tokenizer)} tokens, and the merged model "
            f"has embeddings for {rows}. Save the adapter with save_embedding_layers=True."
        )


def _align_tokens(model: Any, tokenizer: Any, loader: PretrainedLoader) -> dict[str, Any]:
    """Give the model the tokenizer's special tokens, as Trainer does. Returns what generation needs anew."""
    if not model.can_generate():
        internals.align_special_tokens(model, tokenizer)
        return {}
    stored = loader.generation_config()
    if stored is not None:
        model.generation_config = stored
    before = _settings(model.generation_config)
    internals.align_special_tokens(model, tokenizer)
    changes = _differences(before, _settings(model.generation_config))
    if changes and stored is None:
        return _public(model.generation_config.to_diff_dict())
    return changes


def _untying(model: Any) -> dict[str, dict[str, Any]] | None:
    """The values that untie the model. None if some tie stays, or if they change what it computes."""
    config = copy.deepcopy(model.config)
    set_tied(config, False)
    untied = _settings(config)
    read_again = type(config).from_dict(copy.deepcopy(untied))
    expected = type(config).from_dict(_settings(model.config))
    set_tied(expected, False)
    if _settings(read_again) != _settings(expected):
        return None
    if layout_of(_without_values(type(model), read_again), {}).ties:
        return None
    return {files.CONFIG: _differences(_settings(model.config), untied)}


def _settings(config: Any) -> dict[str, Any]:
    return _public(config.to_dict())


def _public(values: dict[Any, Any]) -> dict[str, Any]:
    """A configuration as JSON data, without what says where and by which version it was read."""
    return {
        str(key): _public(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if not str(key).startswith("_") and key != "transformers_version"
    }


def _differences(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in after.items() if before.get(key) != value}
