"""Runs one model's trials in this process: writes an artifact, damages it, checks it and judges the harm."""

import tempfile
import time
import traceback
import zlib
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.damage import harm, injuries
from benchmarks.damage.setups import UNDAMAGED, all_setups
from tests.staging import Staged
from weightsmith.errors import WeightsmithError
from weightsmith.formats.weights_format import WeightsFormat

# How many injuries of a subject's own kinds each artifact gets, before the common ones.
_OWN_INJURIES = 4
_MOST_INJURIES_IF_LARGE = 3


@dataclass(frozen=True)
class Trial:
    # SEED/MODEL/SETUP/INJURY, where injury 0 is the artifact as it was written.
    name: str
    artifact: str
    damage: str
    where: str
    gate: dict
    # "published", with or without a warning, or "refused", or "crashed".
    verdict: str = ""
    said: str = ""
    # None if no file was written. Such a trial doesn't count as harm that was caught.
    measured: harm.Harm | None = None
    # For an injured weights file, the verdict with the read-back switched off.
    by_outputs: str | None = None
    # CPU time.
    check_seconds: float = 0.0
    judge_seconds: float = 0.0

    @property
    def is_injured(self):
        return not self.name.endswith("/0")

    @property
    def is_harmful(self):
        return self.measured is not None and self.measured.changed > harm.LIMIT

    @property
    def is_missed(self):
        return self.is_harmful and self.verdict == "published" and self.measured.is_beyond(self.gate)

    @property
    def is_false_alarm(self):
        return self.damage == UNDAMAGED and self.verdict == "refused"


def _failure(error):
    """The verdict and its words. An error that we didn't mean to raise is no refusal."""
    if isinstance(error, WeightsmithError):
        return "refused", str(error)
    return "crashed", "".join(traceback.format_exception(error, limit=-3))


def _verdict(staged, reads_back=True):
    with nullcontext() if reads_back else patch.object(WeightsFormat, "check", return_value={}):
        try:
            results = staged.check(alone=True)
        except Exception as error:
            return _failure(error)
    codes = [warning["code"] for warning in results.get("warnings", ())]
    return "published", f"{results.get('outputs')}, warnings: {codes}"


class Bench:
    """The trials of one subject under one seed. None depends on which others are run."""

    def __init__(self, make_subject, root, seed=0):
        torch.manual_seed(seed)
        self.name, self.root, self.seed = make_subject.__name__, root, seed
        self.setups = all_setups(make_subject(), self._rng("recipes"))

    def all_trials(self, count):
        for index in range(len(self.setups)):
            yield from self.trials(index, count)

    def trials(self, index, count, kinds=injuries.KINDS, only=None):
        """A setup's artifact as it was written, then with its own injuries, then with `count` of `kinds`.

        With `only`, just the trial of that number is checked and judged.
        """
        setup = self.setups[index]
        subject, name = setup.subject, f"{self.seed}/{self.name}/{index}"
        as_written = Trial(f"{name}/0", setup.artifact, setup.damage, setup.where, setup.gate)
        with tempfile.TemporaryDirectory(dir=self.root) as folder:
            recipe = subject.save(Path(folder))
            recipe |= {"seed": self.seed, "artifacts": {"artifact": setup.options}}
            try:
                staged = Staged(folder, recipe)
            except Exception as error:
                verdict, said = _failure(error)
                yield replace(as_written, verdict=verdict, said=f"not written: {said}")
                return

            torch.manual_seed(self.seed)
            expected = subject.task.outputs(harm.torch_runner(subject.module), subject.others)
            if only in (None, 0):
                yield self._judge(as_written, setup, staged, expected)
            if not setup.is_injured:
                return
            for number, (kind, where) in enumerate(self._injure(index, staged.path, count, kinds), 1):
                if only not in (None, number):
                    continue
                trial = replace(as_written, name=f"{name}/{number}", damage=kind, where=where)
                if setup.damage != UNDAMAGED:
                    trial = replace(trial, damage=setup.damage, where=f"{kind}, {where}")
                if setup.artifact.startswith("weights"):
                    trial = replace(trial, by_outputs=_verdict(staged, reads_back=False)[0])
                yield self._judge(trial, setup, staged, expected)

    def _injure(self, index, path, count, kinds):
        """Leaves one injury after another in the artifact, and yields the kind and the place of each."""
        subject, rng = self.setups[index].subject, self._rng(index)
        sound = {file: file.read_bytes() for file in injuries.model_files(path)}

        def of_kinds(kinds):
            # Most kinds don't apply to most files, so they are tried in rounds.
            for kind in rng.permutation(kinds).tolist() * 100:
                for file, content in sound.items():
                    file.write_bytes(content)
                if where := injuries.hurt(path, kind, rng, subject.example_sizes):
                    yield kind, where

        if subject.is_large:
            count = min(count, _MOST_INJURIES_IF_LARGE)
        return chain(islice(of_kinds(subject.own_injuries), _OWN_INJURIES), islice(of_kinds(kinds), count))

    def _judge(self, trial, setup, staged, expected):
        in_half = setup.subject.runs_onnx_in_half and setup.artifact == "onnx float16"
        start = time.process_time()
        torch.manual_seed(self.seed + 1)
        measured = harm.judge(setup.subject, staged.path, expected, in_half)
        judged = time.process_time()
        verdict, said = _verdict(staged)
        seconds = {"judge_seconds": judged - start, "check_seconds": time.process_time() - judged}
        return replace(trial, measured=measured, verdict=verdict, said=said, **seconds)

    def _rng(self, purpose):
        return np.random.default_rng([self.seed, zlib.crc32(f"{self.name} {purpose}".encode())])
