"""What the names of files say about the set that they belong to: ranks, shards and other parts."""

import re
from collections.abc import Iterable
from typing import NamedTuple

# The number of a rank, after a word that says so.
_RANK = re.compile(r"(?<![a-z])(rank|shard|model_part|tp|pp)[-_]?([0-9]{1,9})(?![0-9])", re.IGNORECASE)
# Any number but that of all ranks.
_NUMBER = re.compile(r"(?<![0-9])(?<!of[-_])(?<!size_)[0-9]{1,9}(?![0-9])")
_WORLD_SIZE = re.compile(r"world_size_([0-9]{1,9})|rank[-_]?[0-9]+[-_]of[-_]([0-9]{1,9})")
# As torch's HuggingFaceStorageWriter names a rank's files. Both numbers count from 1.
OFFSET_FILE = re.compile(
    r"shard-(?P<rank>[0-9]{5})-model-(?P<file>[0-9]{5})-of-(?P<files>[0-9]{5})\.safetensors"
)
_NUMBERED_SHARD = re.compile(r"(?:[0-9]{4}|(?:model|shard|part)[-_]?[0-9]+)-of-([0-9]{1,9})(?![0-9])")

JOIN_DEEPSPEED = (
    "Join them with DeepSpeed's ds_to_universal.py, or with the converter of the code that trained it."
)
JOIN_MEGATRON = (
    "Join them with Megatron-LM's tools/checkpoint/convert.py, with target parallel sizes of 1, or for NeMo "
    "with megatron_change_num_partitions.py."
)
JOIN_LLAMA = "Join them with transformers' convert_llama_weights_to_hf.py."


class NamedSet(NamedTuple):
    """Files or folders that a library numbers, and that don't say how they fit together."""

    # Its groups are numbers that are 0 in a set of one. Without groups, it only ever names a part.
    pattern: re.Pattern[str]
    what: str
    remedy: str

    def is_part(self, name: str, neighbours: Iterable[str]) -> bool:
        """Whether the name is of this kind, and it or its neighbours show that the set has others."""
        if not self.pattern.fullmatch(name):
            return False
        matches = filter(None, map(self.pattern.fullmatch, [name, *neighbours]))
        return not self.pattern.groups or any(int(n) for match in matches for n in match.groups("0"))


LLAMA_FILES = NamedSet(
    re.compile(r"consolidated\.([0-9]{2})\.pth?"), "a model-parallel Llama checkpoint", JOIN_LLAMA
)
DEEPSPEED_FILES = NamedSet(
    re.compile(r"mp_rank_([0-9]+)_model_states\.pt"), "a model-parallel DeepSpeed checkpoint", JOIN_DEEPSPEED
)
MEGATRON_FOLDERS = NamedSet(
    re.compile(r"[mt]p_rank_([0-9]+)(?:_(?:pp_rank_)?([0-9]+))?(?:_([0-9]+))?"),
    "a model-parallel Megatron checkpoint",
    JOIN_MEGATRON,
)
NAMED_FILES = (
    LLAMA_FILES,
    DEEPSPEED_FILES,
    NamedSet(
        re.compile(r"layer_[0-9]+(?:-[a-z]+_[0-9]+)*-model_states\.pt"),
        "a DeepSpeed pipeline, which has a file for each layer",
        JOIN_DEEPSPEED,
    ),
    NamedSet(
        re.compile(r"(?:layer_[0-9]+_)?expert_[0-9]+_mp_rank_[0-9]+_model_states\.pt"),
        "a DeepSpeed mixture of experts, which has a file for each expert",
        JOIN_DEEPSPEED,
    ),
    NamedSet(
        re.compile(r"tp_[0-9]{2}_[0-9]{2}\.pt|non-tp\.pt"),
        "a model that DeepSpeed split for tensor-parallel inference",
        "Only DeepSpeed loads those. Use the checkpoint that they were made from.",
    ),
    NamedSet(
        re.compile(r"model-rank-([0-9]+)-part-([0-9]+)\.safetensors"),
        "the sharded state of vLLM or SGLang",
        "Only their sharded_state loader reads those. Use the checkpoint that they were made from.",
    ),
    NamedSet(
        re.compile(r"model[0-9]+-mp(?!1\.)[0-9]+\.safetensors"),
        "a model that DeepSeek's convert.py split over several ranks",
        "Use the checkpoint that they were made from, or convert it again with --model-parallel 1.",
    ),
)


def is_numbered_shard(name: str) -> bool:
    """Whether the name is like model-00001-of-00003.safetensors, in a set of more than one."""
    match = _NUMBERED_SHARD.search(name)
    return match is not None and int(match[1]) > 1


def names_a_rank(name: str) -> bool:
    """Whether a word in the name says that the number after it is a rank's."""
    return _RANK.search(name) is not None


def names_world_size(name: str) -> bool:
    """Whether the name says how many ranks there are."""
    return _WORLD_SIZE.search(name) is not None


def names_a_first_rank(name: str) -> bool:
    """Whether a set of ranks could start with this name. Ranks count from 0, and shards from 0 or 1."""
    return names_a_rank(name) and all(
        int(number) <= (word == "shard") for word, number in _RANK.findall(name)
    )


def world_size_in(name: str) -> int:
    """The number of ranks, if the name gives it as verl's do, or else 1."""
    match = _WORLD_SIZE.search(name)
    if match is None:
        return 1
    return int(match[1] or match[2])


def other_ranks(name: str, neighbours: Iterable[str]) -> list[str]:
    """The names that differ from this one only in the rank, itself included, in the order of their ranks.

    Without a first rank they are no set, as lora_rank8 and lora_rank16 are not.
    """
    if not names_a_rank(name):
        return [name]
    if OFFSET_FILE.fullmatch(name):
        return sorted({name, *filter(OFFSET_FILE.fullmatch, neighbours)})
    form = _RANK.sub(r"\1/", name)
    names = {name, *(other for other in neighbours if _RANK.sub(r"\1/", other) == form)}
    ordered = sorted(names, key=lambda other: ([int(number) for _, number in _RANK.findall(other)], other))
    if not names_a_first_rank(ordered[0]):
        return [name]
    return ordered


class RankNaming(NamedTuple):
    """How the ranks' files are named: a number between two texts."""

    before: str
    after: str
    width: int
    # The number of rank 0.
    first: int

    def name_of(self, rank: int) -> str:
        return f"{self.before}{rank + self.first:0{self.width}}{self.after}"

    def matches(self, name: str) -> bool:
        return re.fullmatch(f"{re.escape(self.before)}[0-9]+{re.escape(self.after)}", name) is not None


def rank_naming(name: str, rank: int) -> RankNaming | None:
    """The naming that gives this rank's file this name. None if no number in it can be the rank."""
    spans = [match.span(2) for match in _RANK.finditer(name)]
    if len(spans) > 1:
        # These are positions in a mesh.
        return None
    spans = spans or [match.span() for match in _NUMBER.finditer(name)]
    for first in (0, 1):
        for start, end in reversed(spans):
            if int(name[start:end]) == rank + first:
                width = end - start if name[start] == "0" else 1
                return RankNaming(name[:start], name[end:], width, first)
    return None
