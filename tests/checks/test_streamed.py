"""A streamed model's check finds what that of a model in memory finds."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from tests.checks.models import edit_weights, noise, staged, with_data
from tests.checks.test_source import with_wrong_scale
from tests.kinds import tiny
from tests.kinds.test_adapters import merged, train
from weightsmith.checks import cases
from weightsmith.checks.samples import Sampling
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.models.kinds.base import ModelKind
from weightsmith.models.streaming import passes
from weightsmith.models.streaming.tensor import StreamedTensor

pytestmark = pytest.mark.filterwarnings("ignore")
EXPERTS = tiny.TEXT | {"num_key_value_heads": 1, "num_local_experts": 3}


class Reaching(nn.Module):
    """It uses a weight outside the module that owns it, a recurrent layer, and a convolution."""

    def __init__(self):
        super().__init__()
        self.first, self.gru, self.conv = nn.Linear(8, 12), nn.GRU(12, 12), nn.Conv1d(12, 12, 1)
        self.offset = nn.Parameter(torch.randn(1, 64))

    def forward(self, x):
        hidden = self.conv(self.gru(self.first(x)[None])[0][0, :, :, None])[:, :, 0]
        return hidden @ self.first.weight + self.offset[:, :8]


class Hooked(nn.Module):
    """A hook leaves a value on it in the middle of a call, which calls side by side would mix up."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.seen = []
        self.first.register_forward_hook(lambda module, inputs, output: self.seen.append(output))

    def forward(self, x):
        return self.second(self.first(x)) + self.seen.pop()


OUTSIDE = {}


class HookedToADict(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.first.register_forward_hook(lambda module, inputs, output: OUTSIDE.update(hidden=output))

    def forward(self, x):
        self.second(self.first(x))
        return self.head(OUTSIDE["hidden"])


class HookedForOneCall(HookedToADict):
    def forward(self, x):
        seen = []
        with self.first.register_forward_hook(lambda module, inputs, output: seen.append(output)):
            return self.second(self.first(x)) + seen[0]


class KeepingANumber(HookedToADict):
    def forward(self, x):
        OUTSIDE["scale"] = x.abs().max().item()
        return self.second(x) / OUTSIDE["scale"]


class KeepingAMask(HookedToADict):
    def forward(self, x):
        OUTSIDE["mask"] = x != 0
        return self.second(x) * OUTSIDE["mask"]


class Drawing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.second(self.first(x) + torch.randn_like(x))


class OwnLoader(Reaching):
    def load_state_dict(self, state):
        for name, parameter in self.named_parameters():
            parameter.data.copy_(state[name])


class Normed(nn.Sequential):
    def __init__(self):
        norms = nn.utils.parametrizations
        super().__init__(norms.weight_norm(nn.Linear(8, 9)), norms.spectral_norm(nn.Linear(9, 9)))


class Inferring(Reaching):
    @torch.inference_mode()
    def forward(self, x):
        weight = self.first.weight
        return self.first(x) @ weight.to(x.dtype).reshape(12, 8) + x @ weight[:8].T.contiguous()


class Transformed(Reaching):
    def __init__(self):
        super().__init__()
        self.share_memory()

    def forward(self, x):
        return torch.func.jvp(self.first, (x,), (x,))[1] + torch.vmap(self.first)(x)


class Constrained(Drawing):
    def forward(self, x):
        self.first.weight.data = torch.renorm(self.first.weight.data, 2, 0, 10)
        return self.second(self.first(x))


class Doubled(nn.Parameter):
    pass


class Marking(Drawing):
    def __init__(self):
        super().__init__()
        self.first.weight = Doubled(self.first.weight.data)

    def forward(self, x):
        return self.second(self.first(x)) * (2 if isinstance(self.first.weight, Doubled) else 1)


class WritingThroughNumpy(Drawing):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.zeros(8, 8), persistent=False)
        self.mask.numpy()[:4] = 1

    def forward(self, x):
        return self.second(self.first(x) @ self.mask)


class ReadingThroughNumpy(Drawing):
    def forward(self, x):
        return self.second(x @ torch.tensor(self.first.weight.detach().numpy()))


def own(root, model):
    if not (root / "net.pt").exists():
        torch.manual_seed(0)
        torch.save(model().state_dict(), root / "net.pt")
    keys = with_data(root, noise(12, 8)) | {"source": {"path": "net.pt"}}
    return staged(root, model, {"dtype": "float16"}, **keys)


def is_streamed(artifact):
    module = artifact.materials.session().reference().module
    return any(isinstance(each, StreamedTensor) for each in module.parameters())


@pytest.mark.parametrize(
    "model",
    [
        *(Reaching, Drawing, OwnLoader, Normed, Inferring, Transformed, Constrained, ReadingThroughNumpy),
        *(Hooked, HookedToADict, HookedForOneCall, KeepingANumber),
    ],
)
@pytest.mark.parametrize("shares_passes", [False, True])
def test_a_class_of_the_users_gets_the_same_figures(tmp_path, request, monkeypatch, model, shares_passes):
    monkeypatch.setattr(ModelKind, "shares_passes", shares_passes)
    whole = own(tmp_path, model)
    expected, in_memory = whole.check(), whole.materials.model()
    assert not is_streamed(whole)
    request.getfixturevalue("streamed")
    artifact = own(tmp_path, model)
    found = artifact.check()
    assert is_streamed(artifact)
    assert found["outputs"].pop("error") == pytest.approx(expected["outputs"].pop("error"), rel=0.01)
    assert found == expected
    # The reference itself, since a fault in streaming could be on both sides.
    for case, outputs in artifact.materials.test_inputs(None).samples(Sampling(12)):
        torch.testing.assert_close(outputs, in_memory.run(case.inputs))


@pytest.mark.usefixtures("streamed")
def test_a_value_that_only_some_samples_change_stays_with_its_call(tmp_path):
    model, samples = KeepingAMask(), noise(12, 8)
    samples[5, 2:] = 0
    torch.save(model.state_dict(), tmp_path / "net.pt")
    keys = with_data(tmp_path, samples) | {"source": {"path": "net.pt"}}
    keys["inputs"]["x"]["shape"] = [1, 8]
    artifact = staged(tmp_path, KeepingAMask, {"dtype": "float16"}, **keys)
    cases = list(artifact.materials.test_inputs(None).samples(Sampling(12)))
    assert is_streamed(artifact) and len(cases) == 12
    for case, outputs in cases:
        torch.testing.assert_close(outputs["output"], model(case.inputs["x"]))


@pytest.mark.parametrize(("options", "expected"), [({}, True), ({"trust_remote_code": True}, False)])
@pytest.mark.usefixtures("streamed")
def test_only_the_librarys_own_code_shares_passes(tmp_path, options, expected):
    tiny.save(tmp_path / "hf", "LlamaForCausalLM", tiny.tokenizer())
    artifact = tiny.staged(tmp_path, {"format": "native"}, options)
    assert artifact.materials.model().runs_together is expected


@pytest.mark.usefixtures("streamed")
def test_a_model_that_replaces_too_many_of_its_weights_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("weightsmith.models.streaming.tensor._MOST_REPLACED_BYTES", 100)
    with pytest.raises(WeightsmithError, match=r"can't be streamed.*replaces its weights"):
        own(tmp_path, Constrained).check()


@pytest.mark.usefixtures("streamed")
def test_a_weight_that_would_lose_its_class_is_refused(tmp_path):
    new = vars(nn.Parameter)["__new__"]
    with pytest.raises(WeightsmithError, match=r"can't be streamed.*of the class Doubled"):
        own(tmp_path, Marking).check()
    assert vars(nn.Parameter)["__new__"] is new


@pytest.mark.usefixtures("streamed")
def test_a_write_to_a_weights_array_is_refused(tmp_path):
    with pytest.raises(WeightsmithError, match="read-only"):
        own(tmp_path, WritingThroughNumpy).check()


@pytest.mark.usefixtures("streamed")
def test_a_commands_folder_that_is_only_opened_is_streamed_too(tmp_path, monkeypatch):
    tiny.save(tmp_path / "hf", "BertForMultipleChoice")
    copy = f"import shutil, sys; shutil.copytree({str(tmp_path / 'hf')!r}, sys.argv[1])"
    command = {"format": "command", "file": "copy", "run": ["python", "-c", copy, "{output}"]}
    artifact = tiny.staged(tmp_path, command | {"load": "native"})
    kind, opened = artifact.materials.kind(), []
    reopen = kind.reopen
    monkeypatch.setattr(kind, "reopen", lambda path: opened.append(reopen(path)) or opened[-1])
    artifact.check()
    assert opened
    for each in opened:
        assert any(isinstance(weight, StreamedTensor) for weight in each.module.parameters())


@pytest.mark.usefixtures("streamed")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state["conv.weight"].mul_(1.5), "relative L2 error"),
        (lambda state: state.pop("first.weight"), "NaN"),
    ],
)
def test_a_wrong_file_fails(tmp_path, change, message):
    with pytest.raises(CheckError, match=message):
        edit_weights(own(tmp_path, Reaching), change).check()


@pytest.mark.parametrize(
    ("name", "changes"),
    [("LlamaForCausalLM", {}), ("MixtralForCausalLM", EXPERTS), ("T5ForConditionalGeneration", {})],
)
def test_a_kinds_reference_is_the_librarys_model(tmp_path, streamed, name, changes):
    model = tiny.save(tmp_path / "hf", name, tiny.tokenizer(), **changes)
    artifact = tiny.staged(tmp_path, {"format": "native", "dtype": "float16", "check": {"samples": 6}})
    results = artifact.check()
    assert is_streamed(artifact) and "notes" not in results and 0 < results["outputs"]["error"] < 0.02
    ids = {"input_ids": torch.tensor([[5, 9, 30, 7, 2]])}
    ids |= {"decoder_input_ids": ids["input_ids"]} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        found = artifact.materials.session().reference().module(**ids).logits
        torch.testing.assert_close(found, model(**ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_as_many_tokens_are_compared_in_far_fewer_passes(tmp_path, request, monkeypatch):
    tiny.save(tmp_path / "hf", "LlamaForCausalLM", tiny.tokenizer(), max_position_embeddings=200)
    options = {"format": "native", "prune": {"sparsity": 0.01}, "check": {"tolerance": 0.5}}
    whole = tiny.staged(tmp_path, options).check()
    monkeypatch.setattr(cases, "_LARGE_MODEL", 100)
    as_large = tiny.staged(tmp_path, options).check()
    request.getfixturevalue("streamed")
    lookups, embedding = [], passes.embedding
    monkeypatch.setattr(passes, "embedding", lambda *given: lookups.append(1) or embedding(*given))
    found = tiny.staged(tmp_path, options).check()
    assert found["logits"]["tokens"] == as_large["logits"]["tokens"] >= whole["logits"]["tokens"]
    assert found["logits"]["kl_divergence"] == pytest.approx(as_large["logits"]["kl_divergence"], rel=0.01)
    assert (whole["outputs"]["steps"], found["outputs"]["steps"]) == (32, 5)
    # One by one, each side would take over a hundred.
    assert len(lookups) < 25


@pytest.mark.usefixtures("streamed")
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state["model.layers.0.mlp.up_proj.weight"].neg_(), "relative L2 error"),
        (lambda state: state.update({"model.layers.0.mlp.up_proj.weight": torch.ones(9, 9)}), "don't fit"),
    ],
)
def test_the_consumers_loader_gets_the_folders_own_weights(tmp_path, damage, message):
    tiny.save(tmp_path / "hf", "LlamaForCausalLM", tiny.tokenizer())
    artifact = tiny.staged(tmp_path, {"format": "native", "dtype": "float16", "check": {"samples": 4}})
    state = load_file(artifact.path / "model.safetensors")
    state = {name: tensor.clone() for name, tensor in state.items()}
    damage(state)
    save_file(state, artifact.path / "model.safetensors", {"format": "pt"})
    artifact.format.check = lambda *_: {}
    with pytest.raises(WeightsmithError, match=message):
        artifact.check()


@pytest.mark.usefixtures("streamed")
@pytest.mark.parametrize(
    ("name", "changes", "settings"),
    [("LlamaForCausalLM", {}, {"use_dora": True}), ("MixtralForCausalLM", EXPERTS, {})],
)
def test_peft_checks_the_merge_of_a_streamed_model(tmp_path, monkeypatch, name, changes, settings):
    tiny.save(tmp_path / "hf", name, tiny.tokenizer(), **changes)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    train(base, tmp_path / "adapter", target_modules="all-linear", **settings)
    options = {"format": "native", "check": {"samples": 2}}
    artifact = merged(tmp_path, options)
    assert not artifact.failures() and is_streamed(artifact)

    with_wrong_scale(monkeypatch)
    assert list(merged(tmp_path, options).failures()) == ["source-differs"]


@pytest.mark.parametrize("scheme", ["fp8", "int8", "int4"])
def test_a_quantized_folder_gets_the_same_figures(tmp_path, request, monkeypatch, scheme):
    sizes = {"hidden_size": 128, "intermediate_size": 256}
    tiny.save(tmp_path / "hf", "LlamaForCausalLM", tiny.tokenizer(), **sizes)
    check = {"tolerance": 2, "samples": 2, "steps": 2}
    options = {"format": "native", "quantize": scheme, "check": check}
    whole = tiny.staged(tmp_path, options).check()
    request.getfixturevalue("streamed")
    monkeypatch.setattr(passes, "_SMALL_BLOCK", 10_000)
    artifact = tiny.staged(tmp_path, options)
    found = artifact.check()
    assert is_streamed(artifact) and found["logits"] == pytest.approx(whole["logits"], rel=0.05)
    assert found["outputs"]["error"] == pytest.approx(whole["outputs"]["error"], rel=0.05)
