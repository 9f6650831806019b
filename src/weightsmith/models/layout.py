"""The layout of a torch module: its parameters' shapes, ties and orientation."""

from collections.abc import Mapping

import torch

from weightsmith.models.loading import without_wrappers
from weightsmith.transforms.source_model import ModelLayout, Piece, Shape


def layout_of(module: torch.nn.Module, stored: Mapping[str, Shape]) -> ModelLayout:
    """The layout of a module whose checkpoint has the names of its state dict, with these shapes."""
    state = {
        without_wrappers(name): tensor
        for name, tensor in module.state_dict(keep_vars=True).items()
        if isinstance(tensor, torch.Tensor)
    }
    shapes = {
        name: stored.get(name, ()) if torch.nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
        for name, tensor in state.items()
    }
    names_by_tensor: dict[int, list[str]] = {}
    for name, tensor in state.items():
        names_by_tensor.setdefault(id(tensor), []).append(name)
    transposed = [
        without_wrappers(name)
        for prefix, layer in module.named_modules(remove_duplicate=False)
        if _is_transposed(layer)
        for name, _ in layer.named_parameters(prefix, recurse=False)
    ]
    return ModelLayout(
        shapes,
        pieces={name: [Piece.whole(name, stored.get(name, shape))] for name, shape in shapes.items()},
        transposed=transposed,
        ties=[names for names in names_by_tensor.values() if len(names) > 1],
    )


def _is_transposed(layer: torch.nn.Module) -> bool:
    """Whether peft takes its weights as [in, out]: those of transformers' Conv1D, and of some experts."""
    classes = {(each.__module__, each.__name__) for each in type(layer).__mro__}
    return ("transformers.pytorch_utils", "Conv1D") in classes or getattr(
        layer, "is_transposed", None
    ) is True
