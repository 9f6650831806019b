"""What inspect, init and a build say about a source."""

import json

import pytest
import torch
import yaml
from safetensors.torch import save_file
from torch.optim.swa_utils import AveragedModel

from tests.checkpoint_files import messages, state_dict
from weightsmith.cli.main import main
from weightsmith.engine.convert import convert
from weightsmith.engine.project.project import Project
from weightsmith.errors import WeightsmithError
from weightsmith.inspection.inspect import inspect
from weightsmith.transforms.source import load_source

pytestmark = pytest.mark.filterwarnings("ignore")
STATE = state_dict()
NET = torch.nn.Sequential(torch.nn.Linear(3, 2))
BY_LAYER = {
    "body": {"weight": torch.eye(6, 4), "bias": None},
    "head": {"weight": torch.eye(3, 6), "bias": None},
}


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def under(prefix):
    return {prefix + name: tensor.clone() for name, tensor in STATE.items()}


def first_recipes(tmp_path, path="in.pt"):
    """The weights of each recipe that init writes."""
    assert main(["init", path]) == 0
    jobs = [next(iter(recipe.plans.values())).job for recipe in Project(tmp_path).all_recipes()]
    return {job.recipe: load_source(job.spec.source, tmp_path.joinpath).weights for job in jobs}


@pytest.mark.parametrize(
    ("data", "said", "remedy"),
    [
        (under("a.") | under("b.") | {"embed.weight": torch.ones(0)}, "1 empty tensor: embed.weight", None),
        (
            under("model.") | under("ema.module.") | {"ema.n_averaged": torch.tensor(1)},
            "'ema.module.'",
            "model.",
        ),
        (under("online_model.") | under("ema_model."), "or 'online_model.' for the raw", "ema_model."),
        (under("") | under("ema."), "drop 'ema.*'", "ema."),
        ({"cfg": dict.fromkeys("abcdefghij", 1), "mean": torch.ones(3)}, "mostly configuration", None),
    ],
)
def test_all_three_say_it(tmp_path, data, said, remedy):
    torch.save(data, "in.pt")
    first_recipes(tmp_path)
    assert said in (tmp_path / "recipes/in.yaml").read_text()
    assert said in " ".join(inspect(tmp_path / "in.pt")["weights"][0]["notes"])
    assert said in " ".join(messages(convert("in.pt", tmp_path / "out.pt", ["check.accept=[empty-tensors]"])))
    assert not remedy or not messages(
        convert("in.pt", tmp_path / "out.pt", [f"source.strip_prefix={remedy}"])
    )


def test_empty_weights_are_not_written_unasked(tmp_path):
    torch.save(under("a.") | under("b.") | {"embed.weight": torch.ones(0)}, "in.pt")
    with pytest.raises(WeightsmithError, match=r"check\.accept=\[empty-tensors\]"):
        convert("in.pt", tmp_path / "out.pt")
    assert not (tmp_path / "out.pt").exists()


def test_an_ordinary_checkpoint_has_no_note(tmp_path):
    state = STATE | {"quantizer.ema.weight": torch.ones(5), "unused": torch.ones(0)}
    torch.save({"model": state, "args": dict.fromkeys(range(200), 1)}, "in.pt")
    assert not messages(convert("in.pt", tmp_path / "out.pt"))


def test_init_unwraps_an_averaged_model_and_a_build_says_how(tmp_path):
    torch.save({"model": NET.state_dict(), "model_ema": AveragedModel(NET).state_dict()}, "in.pt")
    [note] = messages(convert("in.pt", tmp_path / "out.pt", ["source.weights=model_ema"]))
    assert "set source.strip_prefix to 'module.'" in note
    names = {recipe: list(weights) for recipe, weights in first_recipes(tmp_path).items()}
    assert names == {"in-model": list(NET.state_dict()), "in-model_ema": list(NET.state_dict())}


@pytest.mark.parametrize(
    ("raw", "sign"), [("current_model_state", "averaging_state"), ("ema_state_dict", "message_hub")]
)
def test_the_ema_is_where_the_framework_puts_it(tmp_path, raw, sign):
    torch.save({"state_dict": under(""), raw: under(""), sign: {}}, "in.pt")
    roles = {each["place"]: each["role"] for each in inspect(tmp_path / "in.pt")["weights"]}
    assert roles == {"state_dict": "ema", raw: "weights"}


@pytest.mark.parametrize("masks", [{"body-weight": torch.eye(6, 4)}, BY_LAYER, {"body": BY_LAYER["body"]}])
def test_masks_are_found_flat_or_by_layer_and_init_applies_them(tmp_path, masks):
    wanted = STATE["body.weight"] * torch.eye(6, 4)
    torch.save({"model": STATE, "mask": masks}, "in.pt")
    assert (first_recipes(tmp_path)["in"]["body.weight"].array() == wanted.numpy()).all()
    torch.save(masks, "masks.pt")
    convert("in.pt", tmp_path / "out.pt", ["source.mask.path=masks.pt"])
    assert torch.equal(torch.load("out.pt")["body.weight"], wanted)


def test_init_leaves_scores_that_are_called_masks_to_a_note(tmp_path):
    torch.save({"model": STATE, "mask": {"body.weight": torch.rand(6, 4)}}, "in.pt")
    assert first_recipes(tmp_path)["in"]["body.weight"].array().all()
    assert "they are not applied" in (tmp_path / "recipes/in.yaml").read_text()


def test_init_folds_what_cannot_be_read_otherwise(tmp_path):
    torch.save({"fc.weight": torch.quantize_per_tensor(torch.ones(2, 2), 0.5, 0, torch.qint8)}, "in.pt")
    assert first_recipes(tmp_path)["in"]["fc.weight"].array().tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize(
    ("config", "base"),
    [
        ({"base_model_name_or_path": "models/base"}, "models/base"),
        ({"base_model_name_or_path": "/elsewhere/base"}, "???"),
        ({"base_model_name_or_path": None}, "???"),
    ],
)
def test_init_on_an_adapter_names_its_base(tmp_path, config, base):
    (tmp_path / "models/base").mkdir(parents=True)
    (tmp_path / "tuned").mkdir()
    (tmp_path / "tuned/adapter_config.json").write_text(json.dumps(config | {"r": 1}))
    pair = {"body.lora_A.weight": torch.ones(1, 4), "body.lora_B.weight": torch.ones(6, 1)}
    save_file(pair, "tuned/adapter_model.safetensors")
    assert main(["init", "tuned"]) == 0
    assert yaml.safe_load((tmp_path / "recipes/tuned.yaml").read_text())["source"] == {
        "path": base,
        "lora": "tuned",
    }
