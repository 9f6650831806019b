"""16-bit weights are run in 16 bits: it fails where the loader does that, and warns where a consumer may."""

import pytest
import torch
import transformers
from torch import nn

from tests.checks.models import staged
from tests.staging import Staged

HALF = {"dtype": "float16"}


class Ranges(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 16, bias=False), nn.Linear(16, 4)

    def overflows(self, x):
        return self.second((self.first(x) * 1000).square() / 1e6)

    def underflows(self, x):
        hidden = self.first(x) * 1e-5
        return self.second(hidden / hidden.square().mean(-1, keepdim=True).sqrt())

    def casts_up(self, x):
        return self.second(((self.first(x).float() * 1000).square() / 1e6).to(x.dtype))

    def masks_with_too_low_a_number(self, x):
        return self.second(self.first(x).masked_fill(torch.arange(16) > 8, -1e9).softmax(-1))

    def masks_with_infinity(self, x):
        return self.second((self.first(x) - (torch.arange(16) > 8).to(x.dtype) * 1e4 * 10).softmax(-1))

    def takes_only_float32(self, x):
        return self.second(torch.fft.fft(self.first(x)).real)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("overflows", "`square` in the model (Ranges) gives"),
        ("underflows", "too small for the type"),
        ("masks_with_too_low_a_number", "`masked_fill` in the model (Ranges) gives -1e+09"),
    ],
)
def test_a_state_dict_that_is_wrong_in_a_half_model_gets_a_warning(tmp_path, call, words):
    artifact = staged(tmp_path, Ranges, HALF, call=call)
    assert words in artifact.warnings()["half-overflow"]
    assert staged(tmp_path, Ranges, {"dtype": "bfloat16"}, call=call).warnings() == {}


@pytest.mark.parametrize("call", ["casts_up", "masks_with_infinity", "takes_only_float32"])
def test_one_that_gives_nobody_a_wrong_answer_gets_none(tmp_path, call):
    assert staged(tmp_path, Ranges, HALF, call=call).warnings() == {}


def folder(root, scale, **options):
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(
        vocab_size=30, dim=16, hidden_dim=16, n_layers=1, n_heads=2, initializer_range=0.2
    )
    model = transformers.DistilBertModel(config)
    feed_forward = model.transformer.layer[0].ffn
    feed_forward.lin1.weight.data *= scale
    feed_forward.lin2.weight.data *= scale
    model.save_pretrained(root / "model")
    artifacts = {"it": {"format": "native", **HALF, **options}}
    return Staged(root, {"source": {"path": "model"}, "kind": "transformers", "artifacts": artifacts})


def loaded_by_its_library(artifact):
    return transformers.AutoModel.from_pretrained(artifact.path)(torch.tensor([[3, 4, 5]])).last_hidden_state


def test_a_folder_that_its_loader_runs_in_half_fails_if_that_overflows(tmp_path):
    artifact = folder(tmp_path, 1000)
    assert loaded_by_its_library(artifact).isnan().any()
    failure = artifact.failures()["half-overflow"]
    assert "`linear` in module 'transformer.layer.0.ffn.lin2'" in failure and "bfloat16" in failure


def test_it_can_be_accepted_or_made_in_bfloat16(tmp_path):
    results = folder(tmp_path, 1000, check={"accept": ["half-overflow"]}).check()
    assert results["accepted"]["failures"] and "computed_in" not in results["outputs"]
    artifact = folder(tmp_path, 1000, dtype="bfloat16")
    assert artifact.check()["outputs"]["computed_in"] == "bfloat16"
    assert loaded_by_its_library(artifact).isfinite().all()


def test_its_error_is_that_of_the_half_model(tmp_path):
    artifact = folder(tmp_path, 1)
    inputs = artifact.materials.model().example().inputs
    source, half = (
        transformers.AutoModel.from_pretrained(path) for path in (tmp_path / "model", artifact.path)
    )
    expected, actual = source(**inputs)[0], half(**inputs)[0]
    error = float((actual - expected).norm() / expected.norm())
    outputs = artifact.check()["outputs"]
    assert outputs["computed_in"] == "float16" and outputs["error"] == pytest.approx(error, rel=0.25)
