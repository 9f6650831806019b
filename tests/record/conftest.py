import sys
import textwrap
from dataclasses import dataclass

import pytest
import torch
import yaml

from tests.project import Project

NET = """
import torch
from torch import nn


class Net(nn.Module):
    def __init__(net, width=8, classes=3, kernel=3, slope=0.1):
        super().__init__()
        self = net
        self.conv = nn.Conv1d(4, width, kernel, padding=kernel // 2)
        self.norm = nn.BatchNorm1d(width)
        self.head = nn.Linear(width, classes)
        self.slope = slope

    def features(self, x):
        return nn.functional.leaky_relu(self.norm(self.conv(x)), self.slope).mean(2)

    def forward(self, x):
        return self.head(self.features(x))

    def sharpen(self, factor=2.0):
        self.head.weight.data *= factor
"""
START = "import json\nimport numpy as np\nimport torch\nfrom torch import nn\nfrom net import Net\n"


def trained(module, seed=1):
    """The module, with values in every tensor that no constructor gives."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(torch.rand(tensor.shape, generator=generator) + 0.1)
    return module.eval()


@dataclass
class Recorded:
    code: int
    output: str
    text: str

    @property
    def recipe(self):
        return yaml.safe_load(self.text)

    @property
    def verdicts(self):
        lines = [line.split() for line in self.output.splitlines()]
        return {
            words[1].split(":")[1]: words[0]
            for words in lines
            if words and words[0] in ("equal", "differs", "unsure")
        }

    def marks(self, kind):
        """The recipe's comments of one kind, as one text."""
        comments = self.text.replace("\n#   ", " ").splitlines()
        return " ".join(line for line in comments if line.startswith(f"# {kind}: "))


class Repository(Project):
    """A folder of research code, which is no project yet."""

    def __init__(self, root):
        self.root = root
        self.write("net.py", NET)

    def define(self, source=NET):
        """The classes of some source, for the test's own use."""
        namespace = {}
        exec(textwrap.dedent(source), namespace)
        return namespace

    def net(self, seed=1, **arguments):
        return trained(self.define()["Net"](**arguments), seed)

    def save(self, content, name="best.pt"):
        torch.save(content, self / name)

    def record(self, script, *arguments, code=0, file="export.py", name="export", env=None):
        self.write(file, START + textwrap.dedent(script))
        return self.record_command(file, *arguments, code=code, name=name, env=env)

    def record_command(self, *arguments, code=0, name="export", options=(), env=None):
        run = self.weightsmith("record", *options, "--", sys.executable, *arguments, ok=None, env=env)
        recipe = self / f"recipes/{name}.yaml"
        text = recipe.read_text(encoding="utf-8") if recipe.exists() else ""
        assert run.code == code, f"{run.output}\n{text}"
        assert "weightsmith/record" not in run.output, run.output
        return Recorded(run.code, run.output, text)


@pytest.fixture
def repo(tmp_path):
    return Repository(tmp_path / "repo")
