"""What stands in a checkpoint's tree for the classes and objects that its pickle names."""

from dataclasses import dataclass
from typing import Any

from weightsmith.tensors.tensor import Tensor


@dataclass(frozen=True, slots=True)
class Global:
    """A class, function or constant, by its dotted name."""

    name: str


class Inert:
    """An object that was never made: what its class would have been given."""

    __slots__ = ("arguments", "elements", "items", "kind", "state")

    def __init__(self, kind: str, arguments: tuple[Any, ...] = ()) -> None:
        self.kind = kind
        self.arguments = arguments
        self.state: Any = None
        # The contents of a subclass of dict, and of list or set.
        self.items: dict[Any, Any] | None = None
        self.elements: list[Any] | None = None

    @property
    def attributes(self) -> dict[Any, Any]:
        return self.state if isinstance(self.state, dict) else {}

    def __repr__(self) -> str:
        return f"<{self.kind}>"


class Unreadable(Inert):
    """A tensor whose values can't be had. It is an error only among the weights that are asked for."""

    __slots__ = ("reason",)

    def __init__(self, reason: str) -> None:
        super().__init__("torch.Tensor")
        # Follows the tensor's name in a message, and ends with the remedy.
        self.reason = reason


class Quantized(Unreadable):
    """One of torch.ao's tensors. `plain` has the values that it stands for, if those are asked for."""

    __slots__ = ("plain",)

    def __init__(self, plain: Tensor) -> None:
        super().__init__(
            "is quantized by torch.ao. Set source.fold: [scales] to get the values that it stands for, "
            "or use the checkpoint from before quantizing."
        )
        self.plain = plain


class AttributedDict(dict[Any, Any]):
    """An OrderedDict. A state dict keeps `_metadata` among its attributes."""

    __slots__ = ("state",)
    state: Any

    @property
    def attributes(self) -> dict[Any, Any]:
        state = getattr(self, "state", None)
        return state if isinstance(state, dict) else {}
