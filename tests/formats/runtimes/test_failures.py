"""What the user reads when an export fails, or a runtime crashes."""

import pytest
import torch
from torch import nn

from tests.staging import Staged
from tests.toolchains import tools
from weightsmith.errors import CheckError, RunError
from weightsmith.formats.pt2 import Pt2Format
from weightsmith.formats.runtime.capture import program_file
from weightsmith.formats.runtime.runner import running
from weightsmith.toolchains.toolchain import Toolchain


class Branch(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Loop(nn.Module):
    def forward(self, x):
        return sum(x[..., index] for index in range(x.shape[-1]))


class Table(nn.Module):
    def forward(self, x):
        return x * {size: 1 / size for size in range(1, 99)}[x.shape[-1]]


def net(middle):
    layer = nn.MaxPool1d(3, 2, 1) if middle == "pool" else globals()[middle]()
    return nn.Sequential(nn.Conv1d(2, 2, 1), layer, nn.Tanh())


def staged(root, middle):
    recipe = {
        "source": "model",
        "model": {"_target_": f"{__name__}.net", "middle": middle},
        "inputs": {"x": {"shape": [1, 2, "time"]}},
        "dims": {"time": 8},
        "artifacts": {"it": {"format": "pt2"}},
    }
    return Staged(root, recipe)


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        ("Branch", r"(?s)can't capture the model, at '1' \(Branch\): .*\. Rewrite the code below.*if x.sum"),
        ("Table", r"at '1' \(Table\): TypeError: .*\. The export succeeds with `dynamic: false`\.\n"),
        ("Loop", r"fixed 'time' .* since module '1' \(Loop\) uses"),
    ],
)
def test_a_failed_capture_names_the_module_and_only_a_remedy_that_works(tmp_path, middle, message):
    with pytest.raises(CheckError, match=message):
        staged(tmp_path, middle)


def test_pooling_in_one_dimension_keeps_its_length_dynamic(tmp_path):
    artifact = staged(tmp_path, "pool")
    artifact.check()
    x = torch.randn(1, 2, 37)
    torch.testing.assert_close(
        torch.export.load(artifact.path).module()(x), artifact.materials.model().module(x)
    )


@pytest.mark.slow
def test_a_tools_error_names_the_module_of_the_node_that_it_had_in_hand(tmp_path, monkeypatch):
    def export(self, graph, path, toolchain):
        with program_file(graph) as source:
            toolchain.call(tools.refuse_tanh, source=source)

    monkeypatch.setattr(Pt2Format, "export", export)
    monkeypatch.setattr(Pt2Format, "workarounds", lambda self: {})
    with pytest.raises(
        CheckError, match=r"convert the graph, at '2' \(Tanh\): ValueError: No tanh\. Try another"
    ):
        staged(tmp_path, "pool")


def test_a_crash_counts_against_its_inputs_and_the_next_ones_still_run(tmp_path):
    model = staged(tmp_path, "pool").materials.model()
    with running(model, lambda: Toolchain(title="the runtime").serve(tools.short_only), "Try less.") as run:
        with pytest.raises(RunError, match=r"^the runtime was killed by SIGSEGV\. Try less\.$"):
            run({"x": torch.ones(1, 2, 99)})
        assert run({"x": torch.ones(1, 2, 3)})["output"].shape == (1, 2, 3)
