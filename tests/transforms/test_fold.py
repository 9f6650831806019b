"""torch's own removal and dequantization are the oracles."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, parametrize

from tests.checkpoint_files import messages
from tests.staging import Staged
from weightsmith.engine.convert import convert
from weightsmith.errors import WeightsmithError

pytestmark = pytest.mark.filterwarnings("ignore")
FP8 = torch.float8_e4m3fn


@pytest.fixture
def fold(tmp_path):
    torch.manual_seed(0)

    def run(state, kinds, *settings):
        torch.save(state, tmp_path / "in.pt")
        run.notes = messages(
            convert(str(tmp_path / "in.pt"), tmp_path / "out.pt", [f"source.fold={kinds}", *settings])
        )
        return torch.load(tmp_path / "out.pt")

    return run


def layers():
    """Each with an input. The first has several chunks, and the square ones hide their `dim`."""
    return [
        (nn.Linear(700, 400), (2, 700)),
        (nn.Linear(6, 6), (2, 6)),
        (nn.Conv1d(3, 5, 3), (1, 3, 8)),
        (nn.Conv2d(6, 6, 3), (1, 6, 5, 5)),
        (nn.Conv2d(4, 1, 1), (1, 4, 5, 5)),
        (nn.ConvTranspose1d(3, 5, 4), (1, 3, 8)),
        (nn.ConvTranspose2d(6, 6, 3), (1, 6, 5, 5)),
    ]


def trained(wrap):
    model = nn.ModuleList()
    for layer, shape in layers():
        model.append(wrap(layer))
        for _ in range(3):
            layer(torch.randn(shape)).square().mean().backward()
            torch.optim.SGD(layer.parameters(), 0.02).step()
    return model.eval()


def remove_parametrizations(layer):
    parametrize.remove_parametrizations(layer, "weight")


@pytest.mark.parametrize("dim", [0, 1, None])
@pytest.mark.parametrize(
    ("wrap", "remove"),
    [
        (nn.utils.weight_norm, nn.utils.remove_weight_norm),
        (parametrizations.weight_norm, remove_parametrizations),
    ],
)
def test_weight_norm(fold, wrap, remove, dim):
    model = trained(lambda layer: wrap(layer, dim=dim))
    found = fold(model.state_dict(), "weight_norm")
    for layer in model:
        remove(layer)
    torch.testing.assert_close(dict(found), dict(model.state_dict()))
    assert found._metadata == model.state_dict()._metadata and not fold.notes


@pytest.mark.parametrize(
    ("wrap", "remove"),
    [
        (nn.utils.spectral_norm, nn.utils.remove_spectral_norm),
        (parametrizations.spectral_norm, remove_parametrizations),
    ],
)
def test_spectral_norm(fold, wrap, remove):
    model = trained(wrap)
    found = fold(model.state_dict(), "[weight_norm, spectral_norm]")
    for layer in model:
        remove(layer)
    torch.testing.assert_close(dict(found), dict(model.state_dict()))
    assert fold.notes == ["source.fold: no tensor has weight_norm, so that changes nothing."]


def test_what_the_checkpoint_leaves_open_is_refused(fold):
    with pytest.raises(WeightsmithError, match="whether it is a transposed convolution"):
        fold(nn.utils.spectral_norm(nn.Conv2d(64, 64, 1)).state_dict(), "spectral_norm")
    stacked = parametrizations.spectral_norm(parametrizations.weight_norm(nn.Linear(3, 4)))
    with pytest.raises(WeightsmithError, match="weight_norm alone doesn't say what 'weight' is"):
        fold(stacked.state_dict(), "weight_norm")


def test_a_parametrized_vector_is_folded_once_the_recipe_says_that_it_is_spectral_norm(fold):
    model = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.LayerNorm(6))
    parametrizations.spectral_norm(model[0])
    parametrizations.spectral_norm(model[1])
    parametrize.register_parametrization(model[2], "weight", nn.Softplus())
    state = model.eval().state_dict()
    with pytest.raises(
        WeightsmithError, match=r"parametrization of 1.weight, 2.weight.*source.spectral_dim="
    ):
        fold(state, "spectral_norm")
    rules = "[{tensors: '*', dim: 0}, {tensors: 2.weight, dim: null}]"
    found = fold(state, "spectral_norm", f"source.spectral_dim={rules}")
    remove_parametrizations(model[0])
    remove_parametrizations(model[1])
    torch.testing.assert_close(dict(found), dict(model.state_dict()))


@pytest.mark.parametrize("dim", [0, 1, 2, 3])
def test_spectral_norms_dim_is_found_or_asked_for(fold, dim):
    layer = parametrizations.spectral_norm(nn.Conv2d(5, 5, 5), dim=dim).eval()
    torch.testing.assert_close(fold(layer.state_dict(), "spectral_norm")["weight"], layer.weight)
    # The hooks start from random vectors.
    layer = nn.utils.spectral_norm(nn.Conv2d(5, 5, 5), dim=dim).eval()
    state = layer.state_dict()
    with pytest.raises(WeightsmithError, match=r"source\.spectral_dim="):
        fold(state, "spectral_norm")
    found = fold(state, "spectral_norm", f"source.spectral_dim=[{{tensors: weight, dim: {dim}}}]")
    torch.testing.assert_close(
        found["weight"], nn.utils.remove_spectral_norm(layer).weight, rtol=1e-3, atol=0
    )
    with pytest.raises(WeightsmithError, match="doesn't fit dim 4"):
        fold(state, "spectral_norm", "source.spectral_dim=[{tensors: weight, dim: 4}]")


@pytest.mark.parametrize(
    ("kind", "shapes", "named"),
    [
        ("weight_norm", {"weight_g": (4,), "weight_v": (4, 3)}, "weight_g"),
        ("weight_norm", {"weight_g": (4, 1)}, "weight_g"),
        ("spectral_norm", {"weight_bar": (4, 3), "weight_u": (4,), "weight_v": (3,)}, "weight_u"),
        ("spectral_norm", {"weight_orig": (4, 3), "weight": (4, 3), "weight_u": (4,)}, "weight_orig"),
    ],
)
def test_parts_that_cannot_be_folded_are_named(fold, kind, shapes, named):
    with pytest.raises(WeightsmithError, match=f"can't fold fc.{named}"):
        fold({f"fc.{name}": torch.ones(shape) for name, shape in shapes.items()}, kind)


def test_a_second_parametrization_without_tensors_is_not_lost(fold):
    layer = parametrizations.spectral_norm(nn.Linear(3, 4))
    parametrize.register_parametrization(layer, "weight", nn.Tanh())
    with pytest.raises(WeightsmithError, match=r"weight\.1' stands beside"):
        fold(layer.state_dict(), "spectral_norm")


def test_int8_with_a_zero_point_and_what_scales_cannot_undo(fold):
    state = {"a.weight": torch.tensor([[3, 5]], dtype=torch.int8), "a.weight_scale": torch.tensor([[0.5]])}
    found = fold(state | {"a.weight_zero_point": torch.tensor([[1]], dtype=torch.int8)}, "scales")
    assert {name: value.tolist() for name, value in found.items()} == {"a.weight": [[1, 2]]}
    with pytest.raises(WeightsmithError, match="doesn't fit"):
        fold(state | {"a.weight_scale": torch.ones(5, 5)}, "scales")
    with pytest.raises(WeightsmithError, match=r"'b\.qweight' shows that the weights are packed"):
        fold(state | {"b.qweight": torch.ones(2, dtype=torch.int32)}, "scales")


def test_no_zero_point_or_scale_is_passed_over(fold):
    state = {"a.weight": torch.tensor([[3, 5]], dtype=torch.int8), "a.scale": torch.tensor(0.5)}
    found = fold(state | {"a.zero_point": torch.tensor(1)}, "scales")
    assert {name: tensor.tolist() for name, tensor in found.items()} == {"a.weight": [[1, 2]]}
    with pytest.raises(WeightsmithError, match=r"'b\.scales' is not a name for a scale"):
        fold(state | {"b.weight": state["a.weight"], "b.scales": torch.ones(1)}, "scales")
    with pytest.raises(WeightsmithError, match="stored as exponents"):
        fold(
            {"a.weight": torch.ones(1, 2).to(FP8), "a.weight_scale": torch.ones(1, dtype=torch.uint8)},
            "scales",
        )


def test_scaled_checkpoints_are_averaged_by_their_values_or_not_at_all(fold, tmp_path):
    one = torch.ones(2, 2)
    save_file({"w": (4 * one).to(FP8), "w_scale": torch.tensor(1.0)}, tmp_path / "other.safetensors")
    state, average = (
        {"w": one.to(FP8), "w_scale": torch.tensor(2.0)},
        f"source.average={tmp_path}/other.safetensors",
    )
    assert torch.equal(fold(state, "scales", average)["w"], 3 * one)
    with pytest.raises(WeightsmithError, match="is quantized"):
        fold(state, "[]", average)


def test_quantized_tensors(fold):
    x = torch.randn(5, 300, 200)
    state = {
        "all": torch.quantize_per_tensor(x, 0.03, 7, torch.quint8),
        "wide": torch.quantize_per_tensor(x, 1e-4, 0, torch.qint32),
        "each": torch.quantize_per_channel(
            x, torch.rand(300).double() / 9, torch.arange(300) % 5, 1, torch.qint8
        ),
    }
    wanted = {name: tensor.dequantize() for name, tensor in state.items()}
    torch.testing.assert_close(dict(fold(state, "scales")), wanted, rtol=0, atol=0)
    with pytest.raises(WeightsmithError, match=r"source.fold: \[scales\]"):
        fold(state, "[]")
    with pytest.raises(WeightsmithError, match="can't be unpacked"):
        fold({"w": torch.quantize_per_tensor(x, 0.1, 0, torch.quint4x2)}, "scales")


def test_quantized_models_load_into_their_float_models(fold):
    def make():
        layers = nn.Conv2d(2, 3, 3, bias=False), nn.Flatten(), nn.Linear(3, 4)
        return nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()

    static = make()
    static.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    quantization.prepare(static, inplace=True)(torch.randn(8, 2, 3, 3))
    for model in (quantization.convert(static), quantization.quantize_dynamic(make(), {nn.Linear})):
        plain = make()
        plain.load_state_dict(fold({"model": model.state_dict()}, "scales"))
        assert torch.equal(plain[3].weight, model[3].weight().dequantize()) and not fold.notes
    with pytest.raises(WeightsmithError, match="can't be unpacked"):
        fold(
            quantization.quantize_dynamic(nn.Sequential(nn.LSTM(2, 2), nn.Linear(2, 2))).state_dict(),
            "scales",
        )


@pytest.mark.parametrize(
    ("fold", "keys", "codes"),
    [([], {}, ["unfolded-scales"]), (["scales"], {}, []), ([], {"keep_dtype": ["fc.weight"]}, [])],
)
def test_casting_scaled_weights_without_folding_fails(tmp_path, fold, keys, codes):
    torch.save({"fc.weight": torch.ones(2, 2).to(FP8), "fc.weight_scale": torch.ones(())}, tmp_path / "in.pt")
    half = {"format": "torch", "dtype": "float16"} | keys
    staged = Staged(tmp_path, {"source": {"path": "in.pt", "fold": fold}, "artifacts": {"half": half}})
    assert list(staged.failures()) == codes
    half["check.accept"] = ["unfolded-scales"]
    settings = [f"source.fold={fold}", *(f"{key}={value}" for key, value in half.items())]
    findings = convert(str(tmp_path / "in.pt"), tmp_path / "out.pt", settings).findings
    assert [finding.code for finding in findings] == codes
