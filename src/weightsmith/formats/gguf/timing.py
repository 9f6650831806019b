"""What `weightsmith bench` times for a GGUF file: a prompt and some tokens after it, in llama-bench.

llama-bench makes up its own tokens and keeps only the last position's logits, so the source model is given as
many random tokens and asked for no more.
"""

import contextlib
import json
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from weightsmith.errors import WeightsmithError
from weightsmith.formats.gguf import llama_cpp
from weightsmith.schema.dims import SizeRange
from weightsmith.schema.model import ModelSpec

BENCH = "llama-bench"
_PROMPT_TOKENS = 16
_GENERATED_TOKENS = 8


@dataclass(frozen=True)
class Generation:
    """One sequence: a prompt that is read at once, and tokens that are then generated one by one."""

    prompt: int
    generated: int = _GENERATED_TOKENS

    @classmethod
    def of(cls, spec: ModelSpec) -> "Generation":
        """The prompt has the recipe's example length, if it sets one."""
        size = spec.dims.get("sequence_length")
        if isinstance(size, SizeRange):
            size = size.sizes
        if isinstance(size, tuple):
            size = size[0]
        if isinstance(size, int) and size:
            return cls(size)
        return cls(_PROMPT_TOKENS)

    def __str__(self) -> str:
        return f"{self.prompt} + {self.generated} tokens"


class LlamaBench:
    """Times a file on the CPU. Each run is a new process, which loads the file and warms up untimed."""

    def __init__(self, path: Path, generation: Generation, threads: int) -> None:
        tokens = f"{generation.prompt},{generation.generated}"
        self.workload = str(generation)
        self._generation = generation
        self._path = path
        # Without -p 0 and -n 0 it would run its two default tests as well.
        self._arguments = ["-p", 0, "-n", 0, "-pg", tokens, "-t", threads]
        self._last_seconds = math.inf

    def missing(self) -> str | None:
        """The cause and the remedy, if the program is not installed."""
        if shutil.which(BENCH):
            return None
        return f"it needs {BENCH}. {llama_cpp.INSTALL}"

    def run_for(self, seconds: float) -> list[float]:
        """The seconds of each repetition. There are enough to fill `seconds`, going by the last run."""
        repetitions = max(math.ceil(seconds / self._last_seconds), 1)
        options = ["-r", repetitions, "-ngl", 0, "--device", "none", "-o", "json"]
        with _without_commas(self._path) as path:
            printed = llama_cpp.run(BENCH, ["-m", path, *self._arguments, *options])
        try:
            [test] = json.loads(printed)
            times = [nanoseconds / 1e9 for nanoseconds in test["samples_ns"]]
            self._last_seconds = min(times)
        except (ValueError, LookupError, TypeError):
            raise WeightsmithError(f"{BENCH} printed no timings, but {printed[:200]!r}") from None
        return times

    def same_work(self, module: Any) -> Callable[[], None]:
        """A function that has a transformers model do what llama-bench does."""
        from weightsmith.models.kinds.transformers.generation import cache_arguments, caches

        lengths = [self._generation.prompt, *[1] * self._generation.generated]
        vocabulary = module.get_input_embeddings().num_embeddings
        ids = torch.randint(vocabulary, (1, sum(lengths)), generator=torch.Generator().manual_seed(0))
        steps = torch.split(ids, lengths, dim=1)

        def generate() -> None:
            cache = cache_arguments(module, caches.DynamicCache(config=module.config))
            for step in steps:
                module(input_ids=step, logits_to_keep=1, **cache)

        return generate


@contextlib.contextmanager
def _without_commas(path: Path) -> Iterator[Path]:
    """llama-bench takes a path with a comma for a list of files, so it is given a link instead."""
    if "," not in str(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, "model.gguf")
        link.symlink_to(path.resolve())
        yield link
