"""What a source's files leave open, and only its model can tell."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from weightsmith.tensors.tensor import Tensor

Shape = tuple[int, ...]
T = TypeVar("T")


class Piece(msgspec.Struct, frozen=True):
    """A block of one of the model's parameters, and where the checkpoint stores it.

    Usually it is the whole parameter under another name. A library may also fuse tensors as it loads them,
    such as the experts of a layer, or split one.
    """

    # The tensor's name in the checkpoint.
    stored: str
    # The block's first element in that tensor, and in the parameter.
    stored_start: Shape
    start: Shape
    # The block's size along each of the parameter's axes.
    size: Shape
    # For each axis of the stored tensor, the parameter's axis that it runs along.
    axes: Shape

    @classmethod
    def whole(cls, stored: str, shape: Shape) -> "Piece":
        """A parameter that is stored as it is."""
        zeros = (0,) * len(shape)
        return cls(stored, zeros, zeros, shape, tuple(range(len(shape))))

    def is_whole(self, stored_shape: Shape) -> bool:
        """Whether it starts the parameter, and is all of a stored tensor of this shape, as it is."""
        return self == self.whole(self.stored, stored_shape)


class ModelLayout(msgspec.Struct, frozen=True):
    """A model without its values. Parameters have their names in memory, which adapters use."""

    shapes: dict[str, Shape]
    # Where each parameter is stored, or would be if the checkpoint lacks it. Empty if that can't be followed.
    pieces: dict[str, list[Piece]]
    # The weights that are [in, out], as those of GPT-2's Conv1D are. None if no model was asked.
    transposed: list[str] | None
    # Each group of names that share one tensor.
    ties: list[list[str]] = []
    # The name of the model's body, which a model with a head puts before the names of a bare one.
    prefix: str = ""
    # Stored tensors that the fine-tuned model has no use for, such as the head of another task.
    unused: list[str] = []
    # Buffers that the library extends with zeros when the vocabulary grows.
    padded: list[str] = []
    # Values for config.json and its like that the fine-tune has changed, by file.
    changes: dict[str, dict[str, Any]] = {}
    # Further values, which untie all the parameters. None if the model can't be told to.
    untying: dict[str, dict[str, Any]] | None = None

    def whole_in(self, base: Mapping[str, Tensor], parameter: str) -> str | None:
        """The name of the base's tensor that is this parameter as it is, though perhaps with fewer rows."""
        match self.pieces.get(parameter):
            case [piece] if piece.stored in base and piece.is_whole(base[piece.stored].shape):
                return piece.stored
        return None


class AdapterOutline(msgspec.Struct, frozen=True):
    """What an adapter says about the model that it was trained on."""

    task_type: str
    class_name: str
    # The shapes of the whole tensors that it brings.
    saved: dict[str, Shape]
    # The rows that an embedding needs for its trained tokens.
    token_rows: int


class LoraFile(msgspec.Struct, frozen=True):
    """A diffusion model's LoRA file, for diffusers to read."""

    path: str
    # What messages call it.
    name: str


class LoraTensor(msgspec.Struct, frozen=True):
    """One of a LoRA layer's tensors: a tensor of the file, or what diffusers has cut or scaled out of one."""

    shape: Shape
    # Its key in the file. None if the file doesn't have it as it is.
    key: str | None
    # Otherwise its elements, and their dtype's name.
    data: bytes = b""
    dtype: str = ""


class LoraLayer(msgspec.Struct, frozen=True):
    """A low-rank layer as diffusers has loaded it."""

    # By peft's names for them: `A`, `B`, `B.bias` and so on.
    parts: dict[str, LoraTensor]
    scaling: float


class LoraReading(msgspec.Struct, frozen=True):
    """What diffusers makes of a LoRA file. Each of the file's tensors has its effect in it."""

    # The name of the loader that has taken the file.
    loader: str
    # By the model's names for their modules.
    layers: dict[str, LoraLayer]


class LoraReadings(msgspec.Struct, frozen=True):
    """The readings of some LoRA files, in their order, and the model that they are for."""

    layout: ModelLayout
    readings: list[LoraReading]


class SourceModel:
    """Answers for a source's model. This class itself stands for a source that has none."""

    # Whether the recipe's kind has a configuration that adapters change, so that `layout` is always asked.
    is_configured = False

    def key(self) -> str:
        """Equal for models that give the same answers."""
        return ""

    def config(self) -> dict[str, Any]:
        """The config.json that comes with the checkpoint. Empty if there is none."""
        return {}

    def layout(self, stored: Mapping[str, Shape], adapters: Sequence[AdapterOutline]) -> ModelLayout | None:
        """The model that the adapters were trained on, given the shapes of the base's tensors."""
        return None

    def read_loras(self, stored: Mapping[str, Shape], files: Sequence[LoraFile]) -> LoraReadings | None:
        """Have diffusers put these files on the model. None if it is not one of diffusers' models."""
        return None

    def ask_kind(self, method: str, arguments: Sequence[Any], answer_type: type[T]) -> T | None:
        """Call a method of the recipe's kind where its library may be imported. None if the kind lacks it."""
        return None
