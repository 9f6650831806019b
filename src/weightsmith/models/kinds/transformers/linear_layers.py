"""Which stored matrices `quantize` takes, as the library's model says on the meta device."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from weightsmith.errors import WeightsmithError
from weightsmith.models.kinds.transformers import internals
from weightsmith.models.kinds.transformers.known_layers import LinearLayers, Shape
from weightsmith.models.kinds.transformers.loading import PretrainedLoader
from weightsmith.models.layout import layout_of

_WEIGHT = ".weight"


def linear_layers(loader: PretrainedLoader, stored: Mapping[str, Shape]) -> LinearLayers:
    """The layers of the model in `loader`, given the shapes of the tensors that its folder will hold."""
    config = loader.config()
    with torch.device("meta"):
        model = loader.model_class(config)(config)
    model.tie_weights()
    modules = dict(model.named_modules(remove_duplicate=False))
    wanted = _wanted_modules(model)

    rules = internals.ConversionRules(model)
    if rules.splits_a_weight():
        raise WeightsmithError(
            f"quantize: transformers can't load a quantized {type(model).__name__}, because its loader has a "
            "rule that splits a weight. Use `dtype`, or format onnx."
        )
    state = model.state_dict()
    weights = {}
    experts = []
    ignored = set()
    for name, shape in stored.items():
        parameter, converter, _ = rules.target_of(name, state)
        if parameter not in state:
            continue
        owner = parameter.rpartition(".")[0]
        module = modules[owner]
        is_matrix = name.endswith(_WEIGHT) and len(shape) == 2
        if _holds_experts(module) and state[parameter].dim() == 3:
            if not is_matrix:
                raise WeightsmithError(
                    f"quantize: '{name}' holds all of a layer's experts, and compressed-tensors needs a "
                    "matrix for each. Use `dtype`, or run another quantizer with `format: command`."
                )
            weights[name] = owner
            experts.append(name)
        elif is_matrix and isinstance(module, nn.Linear) and module in wanted and not converter:
            weights[name] = owner
        elif is_matrix and _has_matrix(module):
            ignored.add(name.removesuffix(_WEIGHT))

    # Servers match `ignore` with the stored names, and transformers with those in memory.
    ignored |= {name for name, module in modules.items() if _has_matrix(module)} - set(weights.values())
    return LinearLayers(weights, sorted(ignored), experts)


def _wanted_modules(model: Any) -> set[nn.Module]:
    """The model's body, without its routers and without the layers that share a weight.

    Of a model with several parts, only the language model counts: servers run its towers unquantized.
    """
    body = model.base_model
    if model.config.sub_configs and not model.config.is_encoder_decoder:
        body = model.get_decoder()
    wanted = set(body.modules()) - {model.get_output_embeddings()}
    for module in body.modules():
        if any(map(_holds_experts, module.children())):
            wanted -= set(module.children())
    for names in layout_of(model, {}).ties:
        wanted -= {model.get_submodule(name.rpartition(".")[0]) for name in names}
    return wanted


def _holds_experts(module: nn.Module) -> bool:
    """Whether it has a stack of matrices, with one for each expert."""
    count = getattr(module, "num_experts", None)
    return any(each.dim() == 3 and len(each) == count for each in module.parameters(recurse=False))


def _has_matrix(module: nn.Module) -> bool:
    """Whether a loader may take it for a Linear layer, as servers do a router."""
    weight = getattr(module, "weight", None)
    return isinstance(weight, torch.Tensor) and weight.dim() == 2 and not isinstance(module, nn.Embedding)
