"""A subject is a model with its recipe. A setup is one artifact of it, as a recipe asks for it."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
import torch

from benchmarks.damage import harm

ARTIFACTS = {
    "weights": {"format": "safetensors"},
    "weights float16": {"format": "safetensors", "dtype": "float16"},
    "native": {"format": "native"},
    "native float16": {"format": "native", "dtype": "float16"},
    "onnx": {"format": "onnx"},
    "onnx float16": {"format": "onnx", "dtype": "float16"},
    "onnx int8": {"format": "onnx", "quantize": "dynamic"},
    "onnx static int8": {"format": "onnx", "quantize": "static"},
    "torchscript": {"format": "torchscript"},
    "torchscript float16": {"format": "torchscript", "dtype": "float16"},
}
USUAL_ARTIFACTS = ("weights", "weights float16", "onnx", "onnx float16", "onnx int8", "torchscript")
UNDAMAGED = "none"
# What docs/reference/checks.md promises for a recipe without a `check`.
_DEFAULT_TOLERANCES = {"float32": 1e-4, "float16": 1e-2}
# How many drops, prunings and bad calibrations each subject gets.
_EACH_RISK = 4


@dataclass
class Subject:
    module: torch.nn.Module
    # The recipe's `inputs`, `outputs`, `dims` and `graphs`.
    signature: dict
    # The checks get the samples, and only the judge gets the other batches.
    samples: torch.Tensor
    others: list
    task: harm.Task
    # The `check` of its lossy artifacts.
    gate: dict
    # The constructor's arguments.
    arguments: dict = field(default_factory=dict)
    # Further tensors that the recipe reads, by their file's name.
    data: dict = field(default_factory=dict)
    # The artifacts that must be published while they are undamaged.
    artifacts: tuple = USUAL_ARTIFACTS
    # The `check` of those that are not lossy, where the default won't do.
    checks: dict = field(default_factory=dict)
    # Kinds of injury beside those that every subject gets.
    own_injuries: tuple = ()
    # Setups that may do harm as they are, beside those that every subject gets.
    risks: list = field(default_factory=list)
    # onnx's own evaluator really computes in float16, but is too slow for most subjects.
    runs_onnx_in_half: bool = False
    # A large one gets few injuries and no risky recipes.
    is_large: bool = False

    def __post_init__(self):
        self.module.eval()
        self.others = [np.ascontiguousarray(batch) for batch in self.others]

    @property
    def example_sizes(self):
        dims = self.signature.get("dims", {})
        return {name: size["size"] if isinstance(size, dict) else size for name, size in dims.items()}

    def construct(self):
        return type(self.module)(**self.arguments)

    def with_arguments(self, **arguments):
        """The same weights in a model that is constructed differently."""
        arguments = self.arguments | arguments
        # Constructing draws random numbers, which must not change the data that is made next.
        with torch.random.fork_rng():
            module = type(self.module)(**arguments)
        module.load_state_dict(self.module.state_dict())
        return replace(self, module=module, arguments=arguments)

    def save(self, root):
        """Writes the source and the samples, and gives the recipe without its artifacts."""
        torch.save(self.module.state_dict(), root / "source.pt")
        for name, tensor in {"samples.npy": self.samples, **self.data}.items():
            np.save(root / name, tensor.numpy())
        class_ = type(self.module)
        model = {"_target_": f"{class_.__module__}.{class_.__name__}", **self.arguments}
        return {"source": {"path": "source.pt"}, "model": model, **self.signature}


class TransformersSubject(Subject):
    """A BERT whose source is a folder from `save_pretrained`, and whose samples are texts."""

    _SPECIAL: ClassVar = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    VOCABULARY: ClassVar = [*_SPECIAL, *(f"word{number}" for number in range(32))]

    @classmethod
    def tokens_of(cls, words):
        """What the tokenizer makes of texts that are given as their words' numbers."""
        start, end = (torch.full((len(words), 1), cls._SPECIAL.index(name)) for name in ("[CLS]", "[SEP]"))
        return torch.cat([start, words + len(cls._SPECIAL), end], 1)

    def save(self, root):
        from transformers import BertTokenizer

        tokenizer = BertTokenizer(vocab={word: index for index, word in enumerate(self.VOCABULARY)})
        tokenizer.save_pretrained(root / "source")
        self.module.save_pretrained(root / "source")
        texts = tokenizer.batch_decode(self.samples, skip_special_tokens=True)
        (root / "samples.txt").write_text("\n".join(texts))
        return {"source": {"path": "source"}, "kind": "transformers", "samples": {"text": "samples.txt"}}


@dataclass
class Setup:
    subject: Subject
    # A key of ARTIFACTS.
    artifact: str
    # The kind of harm that the recipe or the model's code risks, and which one of that kind.
    damage: str = UNDAMAGED
    where: str = ""
    # Further keys of the artifact.
    extra: dict = field(default_factory=dict)
    # Whether copies of the artifact are injured, after it has been tried as it was written.
    is_injured: bool = False

    @property
    def options(self):
        """The artifact's entry in the recipe."""
        options = ARTIFACTS[self.artifact] | self.extra
        if "quantize" in options or "prune" in options:
            return options | {"check": self.subject.gate}
        if self.artifact in self.subject.checks:
            return options | {"check": self.subject.checks[self.artifact]}
        return options

    @property
    def gate(self):
        """What the recipe holds the artifact to, in its own words or by default."""
        default = {"tolerance": _DEFAULT_TOLERANCES[self.options.get("dtype", "float32")]}
        return self.options.get("check", default)


def all_setups(subject, rng):
    """The undamaged artifacts, then drops, prunings, bad calibrations and the subject's own risks."""
    setups = [Setup(subject, artifact, is_injured=True) for artifact in subject.artifacts]
    if subject.is_large:
        return setups
    weights = "native" if "native" in subject.artifacts else "weights"
    for name in rng.permutation(list(subject.module.state_dict()))[:_EACH_RISK].tolist():
        setups.append(Setup(subject, weights, "drop", name, {"drop": [name]}))
    for sparsity in rng.uniform(0.05, 0.7, _EACH_RISK).round(2).tolist():
        setups.append(Setup(subject, weights, "pruning", str(sparsity), {"prune": {"sparsity": sparsity}}))
    if "inputs" in subject.signature and subject.samples.is_floating_point():
        calibration = {"calibration": {next(iter(subject.signature["inputs"])): "calibration.npy"}}
        for factor in (0.02, 0.3, 4, 50):
            scaled = replace(subject, data={"calibration.npy": subject.samples * factor})
            setups.append(
                Setup(scaled, "onnx static int8", "calibration", f"samples × {factor}", calibration)
            )
    return setups + subject.risks
