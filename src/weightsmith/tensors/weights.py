"""A model's weights: what readers make, transforms wrap and writers drain."""

from collections.abc import Callable, ItemsView, Iterator, Mapping, ValuesView
from typing import Any

from weightsmith.tensors.tensor import Tensor


class Weights(Mapping[str, Tensor]):
    """An ordered mapping from names to lazy tensors, with the rest of a state dict beside it.

    `metadata` is the state dict's `_metadata` (module path to versions), and `extras` its entries that
    are not tensors, such as `_extra_state`: plain data, in which lazy tensors may be nested.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        metadata: Mapping[str, Any] | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        self._tensors = dict(tensors)
        self.metadata = dict(metadata or {})
        self.extras = dict(extras or {})

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    # Mapping's own versions of these three look each name up again.
    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def items(self) -> ItemsView[str, Tensor]:
        return self._tensors.items()

    def values(self) -> ValuesView[Tensor]:
        return self._tensors.values()

    def __len__(self) -> int:
        return len(self._tensors)

    @property
    def parameters(self) -> int:
        """The number of elements. Tied tensors count once."""
        return sum(tensor.size for tensor in self.names_by_tensor())

    @property
    def nbytes(self) -> int:
        """The size of the elements, counting a tied tensor once."""
        return sum(tensor.nbytes for tensor in set(self.values()))

    def names_by_tensor(self) -> dict[Tensor, list[str]]:
        """Each distinct tensor with all its names, in order of first appearance."""
        names: dict[Tensor, list[str]] = {}
        for name, tensor in self._tensors.items():
            names.setdefault(tensor, []).append(name)
        return names

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Weights":
        """Other tensors with the same metadata and extras."""
        return Weights(tensors, self.metadata, self.extras)

    def map(self, change: Callable[[list[str], Tensor], Tensor]) -> "Weights":
        """Replace each distinct tensor by `change(names, tensor)`, so that ties stay ties."""
        names = self.names_by_tensor()
        return self.wrap(lambda tensor: change(names[tensor], tensor))

    def wrap(self, change: Callable[[Tensor], Tensor]) -> "Weights":
        """As `map`, for a change that needs no names."""
        changed = {tensor: change(tensor) for tensor in dict.fromkeys(self.values())}
        return self.with_tensors(
            dict(zip(self._tensors, map(changed.__getitem__, self.values()), strict=True))
        )
