"""Holds the weights read from a staged file to those that were meant to go into it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from zlib_ng.zlib_ng import crc32

from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.tensors.batches import Pieces, map_bytes, read_small
from weightsmith.tensors.digests import data_digest
from weightsmith.tensors.tensor import Array, Tensor
from weightsmith.tensors.weights import Weights


class _ChecksummedTensor(Tensor):
    """Notes its CRC-32 while a writer streams it, so that the check needn't read and cast it again.

    The check guards against accidents, not forgery, and a CRC costs a tenth of a cryptographic digest.
    """

    __slots__ = ("_tensor", "checksum")

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.dtype, tensor.shape)
        self._tensor = tensor
        self.checksum: int | None = None

    def chunks(self) -> Iterator[Array]:
        checksum, left = 0, self.size
        for chunk in self._tensor.chunks():
            checksum, left = crc32(chunk.view("u1").data, checksum), left - chunk.size
            if not left:
                self.checksum = checksum
            yield chunk

    @classmethod
    def read_batch(cls, tensors: Sequence[Self]) -> list[bytes]:
        batch = read_small([tensor._tensor for tensor in tensors])
        for tensor, data in zip(tensors, batch, strict=True):
            tensor.checksum = crc32(data)
        return batch


def with_checksums(weights: Weights) -> Weights:
    """The same weights. Each notes its checksum when it is streamed, for `compare_tensors`."""
    return weights.wrap(_ChecksummedTensor)


@contextmanager
def reading_back() -> Iterator[None]:
    """A staged file that our own reader refuses has failed its check; the user's input is not at fault."""
    try:
        yield
    except CheckError:
        raise
    except (WeightsmithError, FileNotFoundError) as error:
        raise CheckError(f"it can't be read back: {error}") from error


def compare_tensors(found: Weights, expected: Weights, threads: int | None) -> None:
    """Raise CheckError unless both have the same names, dtypes, shapes and bytes."""
    if missing := [name for name in expected if name not in found]:
        raise CheckError(f"read back, it lacks {listing(missing)}")
    if len(found) > len(expected):
        unknown = [name for name in found if name not in expected]
        raise CheckError(f"read back, it has tensors that it shouldn't: {listing(unknown)}")
    stored = [found[name] for name in expected]
    for (name, wanted), tensor in zip(expected.items(), stored, strict=True):
        if tensor.shape != wanted.shape or tensor.dtype.name != wanted.dtype.name:
            raise CheckError(f"read back, '{name}' is {tensor!r} and not {wanted!r}")
    written = _checksums(list(expected.values()), threads)
    with reading_back():
        read = _checksums(stored, threads)
    if wrong := [name for name, one, other in zip(expected, written, read, strict=True) if one != other]:
        raise CheckError(f"read back, the values of {listing(wrong)} are not those that were written")


def compare_state_dicts(found: Weights, expected: Weights) -> None:
    """Raise CheckError unless both have the same order, ties, `_metadata` and entries that aren't tensors."""
    if list(found) != list(expected):
        raise CheckError("read back, its tensors are in another order")
    if _ties(found) != _ties(expected):
        names = min(_ties(found) ^ _ties(expected))
        raise CheckError(f"read back, the tie between {listing(names)} is not as in the source")
    with reading_back():
        if data_digest(found.metadata) != data_digest(expected.metadata):
            raise CheckError("read back, its _metadata is not the source's")
        if data_digest(found.extras) != data_digest(expected.extras):
            names = tuple(found.extras | expected.extras)
            raise CheckError(f"read back, its entries that aren't tensors differ: {listing(names)}")


def _ties(weights: Weights) -> set[tuple[str, ...]]:
    if len(set(weights.values())) == len(weights):
        return set()
    groups = weights.names_by_tensor().items()
    return {tuple(names) for tensor, names in groups if len(names) > 1 and tensor.size}


def _checksums(tensors: list[Tensor], threads: int | None) -> list[int | None]:
    """A tied tensor is read once, and one that a writer has streamed is not read again."""
    known: dict[Tensor, int | None] = {
        tensor: tensor.checksum for tensor in tensors if isinstance(tensor, _ChecksummedTensor)
    }
    unread = [tensor for tensor in dict.fromkeys(tensors) if known.get(tensor) is None]
    known.update(zip(unread, map_bytes(_checksum, unread, threads), strict=True))
    return [known[tensor] for tensor in tensors]


def _checksum(_: int, pieces: Pieces) -> int:
    checksum = 0
    for piece in pieces:
        checksum = crc32(piece, checksum)
    return checksum
