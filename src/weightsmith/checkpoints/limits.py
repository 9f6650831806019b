"""The most that a checkpoint may ask for, far above real use. See docs/reference/checkpoints.md."""

from weightsmith.errors import DamagedError, WeightsmithError

# Of a pickle, a safetensors header, a zip directory or an index of shards.
DESCRIPTION_BYTES = 128_000_000
PICKLE_STEPS = 20_000_000
# A pickled tensor takes six objects: four tuples, a dict and the tensor itself.
CONTAINERS = 4_000_000
# Those that a pickle remembers for later, its strings and numbers, and those that a JSON text holds.
VALUES = 5_000_000
PICKLE_STACK = 1_000_000
NESTING = 100
TENSORS = 500_000
DIMENSIONS = 32
NAME_LENGTH = 4_000
# Of a tensor with more elements than the file stores for it: an expanded view, or a sparse tensor.
UNSTORED_ELEMENTS = 2**34
# Of one entry as plain data, where what is shared counts each time that it appears.
PLAIN_VALUES = 1_000_000
# Of an archive: the files in it, and how many of them are opened to find the one with weights.
MEMBERS = 100_000
SEARCHED_MEMBERS = 100
# Unpacked bytes for each packed one. Deflate can't exceed this, and other methods do only for long runs.
INFLATION = 1032


class Malformed(Exception):
    """A flaw in a file, found by code that doesn't know which file. Says what, as a clause."""


class PastLimit(Malformed):
    def __init__(self, limit: int, what: str) -> None:
        super().__init__(f"it is past the limit of {limit:,} {what}")


def refusal(path: object, flaw: Malformed | str) -> WeightsmithError:
    if isinstance(flaw, PastLimit):
        return WeightsmithError(
            f"{path} is refused: {flaw}. If it is genuine, save the weights on their own."
        )
    return DamagedError(f"{path} is damaged: {flaw}. Download, copy or save it again.")
