"""Runs one model's trials in this process: writes an artifact, damages it, checks it and judges the harm."""

import zlib
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import cycle, islice
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.damage import harm, injuries
from tests.staging import Staged
from weightsmith.errors import WeightsmithError
from weightsmith.formats.weights_format import WeightsFormat

ARTIFACTS = {
    "weights": {"format": "safetensors"},
    "weights float16": {"format": "safetensors", "dtype": "float16"},
    "onnx": {"format": "onnx"},
    "onnx float16": {"format": "onnx", "dtype": "float16"},
    "onnx int8": {"format": "onnx", "quantize": "dynamic"},
    "torchscript": {"format": "torchscript"},
}


@dataclass
class Trial:
    model: str
    artifact: str
    damage: str
    where: str
    changed: float
    verdict: str
    said: str
    # For an edited weights file, the verdict with the read-back switched off.
    by_outputs: str | None = None

    @property
    def is_harmful(self):
        return self.changed > harm.LIMIT

    @property
    def is_missed(self):
        return self.is_harmful and self.verdict == "passed"

    @property
    def is_false_alarm(self):
        return self.damage == "none" and self.verdict != "passed"


def _verdict(staged, reads_back=True):
    with nullcontext() if reads_back else patch.object(WeightsFormat, "check", return_value={}):
        try:
            results = staged.check(alone=True)
        except WeightsmithError as error:
            return "refused", str(error)
    codes = [warning["code"] for warning in results.get("warnings", ())]
    return ("warned", " ".join(codes)) if codes else ("passed", str(results.get("outputs")))


class Bench:
    def __init__(self, make_subject, root, seed=0):
        torch.manual_seed(seed)
        self.name, self.subject, self.seed = make_subject.__name__, make_subject(), seed
        self.root = root / self.name
        self.root.mkdir()
        torch.save(self.subject.module.state_dict(), self.root / "source.pt")
        np.save(self.root / "samples.npy", self.subject.samples.numpy())
        self.expected = self._answers(self.subject.module)

    def injected(self, artifact, count, kinds=injuries.KINDS):
        """The undamaged artifact, then `count` injuries to copies of it."""
        staged = self._stage(ARTIFACTS[artifact])
        yield self._judge(staged, artifact, "none", "")
        sound, rng = staged.path.read_bytes(), self._rng(artifact)
        hurt = injuries.BY_SUFFIX[staged.path.suffix]

        def trials():
            for kind in cycle(map(str, rng.permutation(kinds))):
                staged.path.write_bytes(sound)
                if where := hurt(staged.path, kind, rng, self.subject.signature.get("dims", {})):
                    trial = self._judge(staged, artifact, kind, where)
                    if artifact.startswith("weights"):
                        trial.by_outputs = _verdict(staged, reads_back=False)[0]
                    yield trial

        yield from islice(trials(), count)

    def through_recipes(self, count):
        """`count` each of drops, prunings and bad calibrations, and the exports of a model that branches."""
        rng, module, samples = self._rng("recipes"), self.subject.module, self.subject.samples
        for name in rng.permutation(list(module.state_dict()))[:count]:
            yield self._try("weights", "drop", str(name), {"drop": [str(name)]})
        for sparsity in rng.uniform(0.05, 0.7, count).round(2).tolist():
            yield self._try("weights", "pruning", str(sparsity), {"prune": {"sparsity": sparsity}})
        first = next(iter(self.subject.signature["inputs"]))
        for factor in rng.permutation([0.02, 0.3, 4, 50])[:count] if samples.is_floating_point() else ():
            np.save(self.root / "calibration.npy", (samples * factor).numpy())
            options = {"quantize": "static", "calibration": {first: "calibration.npy"}}
            yield self._try("onnx int8", "calibration", f"samples × {factor}", options)
        if hasattr(module, "branching"):
            module.branching = True
            expected = self._answers(module)
            module.branching = False
            for artifact in ("onnx", "onnx float16", "torchscript")[:count]:
                options = {} if artifact == "torchscript" else {"exporter": "torchscript"}
                yield self._try(artifact, "traced branch", "", options, expected, branching=True)

    def _try(self, artifact, damage, where, options, expected=None, **arguments):
        try:
            staged = self._stage(ARTIFACTS[artifact] | options, **arguments)
        except WeightsmithError as error:
            # There is no file to judge, so the trial doesn't count as harm that was caught.
            return Trial(self.name, artifact, damage, where, 0.0, "refused", f"not written: {error}")
        return self._judge(staged, artifact, damage, where, expected)

    def _stage(self, options, **arguments):
        subject, class_ = self.subject, type(self.subject.module)
        if "quantize" in options or "prune" in options:
            options = options | {"check": subject.gate}
        model = {"_target_": f"{class_.__module__}.{class_.__name__}", **subject.arguments, **arguments}
        recipe = {"source": {"path": "source.pt"}, "model": model, "seed": self.seed, **subject.signature}
        return Staged(self.root, recipe | {"artifacts": {options["format"]: options}})

    def _judge(self, staged, artifact, damage, where, expected=None):
        def construct():
            return type(self.subject.module)(**self.subject.arguments)

        torch.manual_seed(self.seed)
        expected = self.expected if expected is None else expected
        changed = harm.share_changed(self.subject, staged.path, construct, expected)
        return Trial(self.name, artifact, damage, where, changed, *_verdict(staged))

    def _answers(self, module):
        return self.subject.task[0](harm.torch_runner(module), self.subject.others)

    def _rng(self, purpose):
        return np.random.default_rng([self.seed, zlib.crc32(f"{self.name} {purpose}".encode())])
