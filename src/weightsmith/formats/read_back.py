"""Holds the weights read from a staged file to those that were meant to go into it."""

from collections.abc import Iterator
from contextlib import contextmanager

from zlib_ng.zlib_ng import crc32

from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.tensors.digests import data_digest
from weightsmith.tensors.parallel import parallel_map, threads_for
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


def with_checksums(weights: Weights) -> Weights:
    return weights.map(lambda _, tensor: _ChecksummedTensor(tensor))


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
    """The names, dtypes, shapes and bytes."""
    if missing := [name for name in expected if name not in found]:
        raise CheckError(f"read back, it lacks {listing(missing)}")
    if strangers := [name for name in found if name not in expected]:
        raise CheckError(f"read back, it has tensors that it shouldn't: {listing(strangers)}")
    pairs: dict[tuple[Tensor, Tensor], str] = {}
    for name, wanted in expected.items():
        if (found[name].dtype.name, found[name].shape) != (wanted.dtype.name, wanted.shape):
            raise CheckError(f"read back, '{name}' is {found[name]!r} and not {wanted!r}")
        pairs.setdefault((found[name], wanted), name)

    def is_same(pair: tuple[Tensor, Tensor]) -> bool:
        wanted = _checksum(pair[1])
        with reading_back():
            return _checksum(pair[0]) == wanted

    same = parallel_map(is_same, pairs, threads_for([wanted.nbytes for _, wanted in pairs], threads))
    if wrong := [name for name, equal in zip(pairs.values(), same, strict=True) if not equal]:
        raise CheckError(f"read back, the values of {listing(wrong)} are not those that were written")


def compare_state_dicts(found: Weights, expected: Weights) -> None:
    """What a state dict has besides its tensors."""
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
    groups = weights.names_by_tensor().items()
    return {tuple(names) for tensor, names in groups if len(names) > 1 and tensor.size}


def _checksum(tensor: Tensor) -> int:
    if isinstance(tensor, _ChecksummedTensor) and tensor.checksum is not None:
        return tensor.checksum
    checksum = 0
    for chunk in tensor.chunks():
        checksum = crc32(chunk.view("u1").data, checksum)
    return checksum
