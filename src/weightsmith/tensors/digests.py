"""Digests of tensors' content, whatever container holds them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from blake3 import blake3

from weightsmith.tensors.batches import map_bytes, read_small
from weightsmith.tensors.tensor import Array, Tensor
from weightsmith.tensors.weights import Weights


class DigestingTensor(Tensor):
    """Hashes a tensor while someone else streams it, which saves reading it twice."""

    __slots__ = ("_tensor", "digest")

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.dtype, tensor.shape)
        self._tensor = tensor
        self.digest: str | None = None

    def chunks(self) -> Iterator[Array]:
        if self.digest:
            yield from self._tensor.chunks()
            return
        hasher = blake3(repr(self).encode())
        left = self.size
        for chunk in self._tensor.chunks():
            left -= chunk.size
            hasher.update(chunk.view("u1").data)
            # Do this before the last chunk is yielded, since the caller may not ask for another.
            if not left:
                self.digest = hasher.hexdigest()
            yield chunk
        self.digest = hasher.hexdigest()

    @classmethod
    def read_batch(cls, tensors: Sequence[Self]) -> list[bytes]:
        batch = read_small([tensor._tensor for tensor in tensors])
        for tensor, data in zip(tensors, batch, strict=True):
            if not tensor.digest:
                tensor.digest = blake3(repr(tensor).encode() + data).hexdigest()
        return batch


def tensor_digest(tensor: Tensor) -> str:
    """BLAKE3 of the dtype and shape as text (`float32 [2, 3]`), then the bytes in C order."""
    digesting = _digesting(tensor)
    if digesting.digest is None:
        for _ in digesting.chunks():
            pass
    assert digesting.digest is not None
    return digesting.digest


def tensor_digests(weights: Weights, threads: int | None = None) -> dict[str, str]:
    """The digest of each tensor, by name."""
    digesting = {tensor: _digesting(tensor) for tensor in weights.values()}
    unread = [tensor for tensor in digesting.values() if not tensor.digest]
    # Reading a tensor to its end is what computes its digest.
    map_bytes(lambda _, pieces: sum(map(len, pieces)), unread, threads)
    return {name: tensor_digest(digesting[tensor]) for name, tensor in weights.items()}


def weights_digest(weights: Weights, digests: Mapping[str, str]) -> str:
    """One digest for the names, their order, the ties, the tensors, the metadata and the extras."""
    first_names: dict[Tensor, str] = {}
    rows = [(name, first_names.setdefault(tensor, name), digests[name]) for name, tensor in weights.items()]
    rest = data_digest([weights.metadata, weights.extras])
    return blake3(json.dumps([rows, rest]).encode()).hexdigest()


def data_digest(data: Any) -> str:
    """A digest of plain data in which tensors may be nested. Order and types count."""
    return blake3(json.dumps(_tagged(data)).encode()).hexdigest()


def _digesting(tensor: Tensor) -> DigestingTensor:
    if isinstance(tensor, DigestingTensor):
        return tensor
    return DigestingTensor(tensor)


def _tagged(data: Any) -> Any:
    """The data as JSON can hold it, with each container marked by its type and each tensor as its digest."""
    if data is None or isinstance(data, bool | int | float | str):
        return data
    if isinstance(data, Tensor):
        return {"tensor": tensor_digest(data)}
    if isinstance(data, Mapping):
        return {"dict": [[_tagged(key), _tagged(value)] for key, value in data.items()]}
    if isinstance(data, list | tuple):
        return {type(data).__name__: [_tagged(item) for item in data]}
    if isinstance(data, set | frozenset):
        return {"set": sorted(data_digest(item) for item in data)}
    return {type(data).__name__: repr(data)}
