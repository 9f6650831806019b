"""The `source` key: what the model's weights are."""

import re
from typing import Annotated

from weightsmith.schema.base import FilePath, Options, doc


class Rename(Options, frozen=True):
    pattern: Annotated[str, doc("A regular expression, searched for in each name.")]
    to: Annotated[str, doc("Its replacement; \\1 is the first group.")]

    def __post_init__(self) -> None:
        try:
            re.compile(self.pattern).sub(self.to, "")
        except (re.error, IndexError) as error:
            raise ValueError(
                f"'{self.pattern}' to '{self.to}' is not a valid substitution: {error}"
            ) from None


class Mask(Options, frozen=True):
    path: Annotated[FilePath | None, doc("A file of 0/1 tensors.")] = None
    key: Annotated[str | None, doc("Where the masks are in the checkpoint, or in `path`.")] = None
    soft: Annotated[str | None, doc("The name of each layer's soft mask, such as mask_weight.")] = None
    initial_value: Annotated[float | None, doc("The value that the soft masks started from.")] = None

    def __post_init__(self) -> None:
        hard = self.path is not None or self.key is not None
        if hard == (self.soft is not None):
            raise ValueError("give either path or key for a hard mask, or soft for a soft one")
        if self.soft is not None and self.initial_value is None:
            raise ValueError(
                "a soft mask needs the initial_value used in training: checkpoints don't hold it"
            )
        if hard and self.initial_value is not None:
            raise ValueError("initial_value belongs to soft masks only")


class Source(Options, frozen=True):
    path: Annotated[FilePath, doc("A file, a folder of shards, or a URL.", min_length=1)]
    sha256: Annotated[str | None, doc("Pins the file.")] = None
    weights: Annotated[str | None, doc("Where the weights are in the file; / separates levels.")] = None
    unwrap: Annotated[bool, doc("Remove the prefixes of DataParallel, torch.compile and FSDP.")] = True
    strip_prefix: Annotated[str | None, doc("Keep the tensors under this prefix, and remove it.")] = None
    rename: Annotated[tuple[Rename, ...], doc("Substitutions on the names, in order.")] = ()
    mask: Annotated[Mask | None, doc("A pruning mask to apply.")] = None

    def __post_init__(self) -> None:
        if self.sha256 is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", self.sha256):
            raise ValueError(f"sha256 must be 64 hex digits, not '{self.sha256}'")

    @property
    def paths(self) -> list[str]:
        """The checkpoint, and the mask's file if there is one."""
        return [self.path, *([self.mask.path] if self.mask and self.mask.path else [])]


def is_url(path: str) -> bool:
    return "://" in path
