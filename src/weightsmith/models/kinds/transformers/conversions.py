"""Where a checkpoint stores each of a model's parameters, by the library's own conversion rules.

transformers renames, fuses, splits and transposes tensors as it loads them. Its rules are run here on tensors
without values, and each block is followed through their operations.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch.overrides import TorchFunctionMode

from weightsmith.models.kinds.transformers import internals
from weightsmith.transforms.source_model import Piece, Shape


def stored_pieces(model: Any, stored: Mapping[str, Shape]) -> tuple[dict[str, list[Piece]], list[str]]:
    """The pieces of each of the model's parameters, and the stored names that it has no place for."""
    rules = internals.ConversionRules(model)
    state = model.state_dict()
    pieces: dict[str, list[Piece]] = {}
    unused = []
    converters: dict[str, Any] = {}
    follower = _PieceFollower()
    for name in sorted(stored, key=rules.order):
        parameter, converter, pattern = rules.target_of(name, state)
        if parameter not in state:
            unused.append(name)
        elif converter is None:
            pieces[parameter] = [Piece.whole(name, stored[name])]
        else:
            if parameter not in converters:
                converters[parameter] = copy.deepcopy(converter)
            converters[parameter].add_tensor(parameter, name, pattern, follower.tensor(name, stored[name]))
    for first, converter in converters.items():
        with follower:
            converted = converter.convert(first, model=model, config=model.config)
        for parameter, result in converted.items():
            pieces[parameter] = follower.pieces(result[0] if isinstance(result, list) else result)

    absent = {name: tensor for name, tensor in state.items() if name not in pieces}
    for name, tensor in absent.items():
        pieces[name] = [Piece.whole(rules.saved_name(name), tuple(tensor.shape))]
    return pieces, unused


class _PieceFollower(TorchFunctionMode):
    """Knows the stored blocks that each tensor consists of. An unknown operation's result has none."""

    def __init__(self) -> None:
        super().__init__()
        # By each tensor's id. The tensor is kept, so that its id is not used again.
        self._known: dict[int, tuple[torch.Tensor, list[Piece]]] = {}

    def tensor(self, name: str, shape: Shape) -> torch.Tensor:
        """A tensor without values that stands for a stored one."""
        tensor = torch.empty(shape, device="meta")
        self._known[id(tensor)] = tensor, [Piece.whole(name, shape)]
        return tensor

    def pieces(self, tensor: torch.Tensor) -> list[Piece]:
        return self._known.get(id(tensor), (None, []))[1]

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        if name in ("contiguous", "clone"):
            self._note(result, self.pieces(args[0]))
        elif name == "transpose":
            first, second = (axis % result.dim() for axis in (*args[1:], *kwargs.values()))
            self._note(result, [_transposed(piece, first, second) for piece in self.pieces(args[0])])
        elif name in ("chunk", "split"):
            self._split(args[0], result, kwargs.get("dim", args[2] if len(args) > 2 else 0))
        elif name in ("cat", "stack"):
            self._join(args[0], result, kwargs.get("dim", args[1] if len(args) > 1 else 0))
        return result

    def _note(self, tensor: torch.Tensor, pieces: list[Piece]) -> None:
        self._known[id(tensor)] = tensor, pieces

    def _split(self, whole: torch.Tensor, parts: Sequence[torch.Tensor], axis: int) -> None:
        axis %= whole.dim()
        start = 0
        for part in parts:
            stop = start + part.shape[axis]
            cuts = (_cut(piece, axis, start, stop) for piece in self.pieces(whole))
            self._note(part, [piece for piece in cuts if piece.size[axis] > 0])
            start = stop

    def _join(self, parts: Sequence[torch.Tensor], whole: torch.Tensor, axis: int) -> None:
        if not all(map(self.pieces, parts)):
            return
        axis %= whole.dim()
        joined = []
        start = 0
        for part in parts:
            is_stacked = part.dim() < whole.dim()
            for piece in self.pieces(part):
                if is_stacked:
                    piece = _with_new_axis(piece, axis)
                joined.append(replace(piece, start=_changed(piece.start, axis, piece.start[axis] + start)))
            start += 1 if is_stacked else part.shape[axis]
        self._note(whole, joined)


def _changed(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def _transposed(piece: Piece, first: int, second: int) -> Piece:
    order = list(range(len(piece.size)))
    order[first], order[second] = second, first
    return replace(
        piece,
        start=tuple(piece.start[axis] for axis in order),
        size=tuple(piece.size[axis] for axis in order),
        axes=tuple(order[axis] for axis in piece.axes),
    )


def _with_new_axis(piece: Piece, axis: int) -> Piece:
    return replace(
        piece,
        start=(*piece.start[:axis], 0, *piece.start[axis:]),
        size=(*piece.size[:axis], 1, *piece.size[axis:]),
        axes=tuple(each + (each >= axis) for each in piece.axes),
    )


def _cut(piece: Piece, axis: int, start: int, stop: int) -> Piece:
    """What is left of the piece in a slice of its tensor. Its size there is below 1 if nothing is."""
    low = max(piece.start[axis], start)
    high = min(piece.start[axis] + piece.size[axis], stop)
    skipped = low - piece.start[axis]
    stored_start = tuple(
        first + skipped * (along == axis) for first, along in zip(piece.stored_start, piece.axes, strict=True)
    )
    return replace(
        piece,
        stored_start=stored_start,
        start=_changed(piece.start, axis, low - start),
        size=_changed(piece.size, axis, high - low),
    )
