import json

import pytest
import torch
from safetensors.torch import save_file

from tests.checkpoints.oracle import adam_state, flip_bit_in, network, raw, saved
from weightsmith.cli.main import main


@pytest.fixture
def inspect(capsys):
    def run(*words, code=0):
        assert main(["inspect", *map(str, words)]) == code
        output = capsys.readouterr()
        return json.loads(output.out) if "--json" in words else output.out + output.err

    return run


def test_where_the_bytes_go(tmp_path, inspect):
    model = network()
    state = model.state_dict()
    size = sum(tensor.nbytes for tensor in state.values())
    parameters = [parameter.nbytes for parameter in model.parameters()]
    tree = {
        "epoch": 3,
        "model": state,
        "extra_state": {"ema": {name: tensor.clone() for name, tensor in state.items()}},
        "optimizers": [adam_state(model)],
        "mask": {"2-weight": torch.ones(2, 4, dtype=torch.bool)},
        "loss": torch.tensor(0.5),
    }
    path = saved(tmp_path / "a.pt", tree)
    report = inspect(path, "--json")
    assert (report["container"], report["size"]) == ("torch", path.stat().st_size)
    optimizer = 2 * sum(parameters) + 4 * len(parameters)
    assert report["bytes"] == {"weights": size, "ema": size, "optimizer": optimizer, "mask": 8, "other": 4}
    assert report["candidates"] == ["model", "extra_state/ema"]
    assert report["entries"][0] == {"key": "epoch", "value": "3", "tensors": 0, "bytes": 0}
    assert [tensor["name"] for tensor in report["weights"][1]["tensors"]] == list(state)
    assert "torch.FloatStorage" in report["classes"]
    assert "source.weights must choose one of: model, extra_state/ema" in inspect(path)
    assert [each["place"] for each in inspect(path, "--json", "--weights", "mask")["weights"]] == ["mask"]


def test_dtypes_and_ties(tmp_path, inspect):
    table = torch.ones(5, 2).half()
    path = saved(tmp_path / "a.pt", {"embed.weight": table, "steps": torch.tensor(1), "head.weight": table})
    [weights] = inspect(path, "--json")["weights"]
    assert (weights["elements"], weights["dtypes"]) == (11, {"float16": 20, "int64": 8})
    assert "embed.weight = head.weight" in inspect(path)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e5m2, torch.complex64]
)
def test_statistics(tmp_path, inspect, dtype):
    weight = torch.tensor([0, -0.0, 0, -6, 2, torch.nan, torch.inf, -torch.inf]).to(dtype)
    path = saved(tmp_path / "a.pt", {"weight": weight, "empty": torch.ones(0), "flag": torch.tensor(True)})
    [weights] = inspect(path, "--json", "--stats")["weights"]
    assert weights["statistics"] == {"zeros": 3, "nan": 1, "inf": 2, "max_abs": 6}
    assert "1 NaN, 2 inf, in weight" in inspect(path, "--stats")


def test_what_float16_cannot_hold(tmp_path, inspect):
    path = saved(tmp_path / "a.pt", {"fits": torch.tensor(65519.0), "large": torch.tensor(-65520.0)})
    assert "too large for float16  large\n" in inspect(path, "--stats")


def test_only_statistics_read_the_data(tmp_path, inspect):
    weight = torch.randn(9)
    path = flip_bit_in(saved(tmp_path / "a.pt", {"weight": weight}), raw(weight))
    assert "weight" in inspect(path)
    assert "CRC" in inspect(path, "--stats", code=2)


def test_long_lists_are_cut(tmp_path, inspect):
    path = saved(tmp_path / "a.pt", {f"layer{index}.weight": torch.ones(1) for index in range(50)})
    assert "and 38 more" in inspect(path)
    assert "layer49.weight" in inspect(path, "--all")


def test_names_cannot_control_the_terminal(tmp_path, inspect):
    save_file({"a\x1b[2J\nb\u202e": torch.ones(1), "重み": torch.ones(1)}, tmp_path / "a", {"k\x07": "v\r"})
    text = inspect(tmp_path / "a")
    assert all(line.isprintable() for line in text.split("\n"))
    assert "a\\x1b[2J\\nb\\u202e" in text
    assert "重み" in text
    path = saved(tmp_path / "b.pt", {"a\x1b[2J": {"weight": torch.ones(2)}, "b": {"weight": torch.ones(2)}})
    assert "\x1b" not in inspect(path, "--weights", "missing", code=2)


def test_one_unusable_candidate_does_not_hide_the_others(tmp_path, inspect):
    tree = {"model": {"weight": torch.ones(2)}, "ema": {"weight": torch.ones(2, device="meta")}}
    model, ema = inspect(saved(tmp_path / "a.pt", tree), "--json")["weights"]
    assert (model["bytes"], "meta device" in ema["problem"]) == (8, True)


def test_a_file_without_tensors(tmp_path, inspect):
    assert "holds no tensors" in inspect(saved(tmp_path / "a.pt", {"epoch": 1}), code=2)


def test_a_sparse_artifact_shows_its_size_against_dense(tmp_path, inspect):
    source, sparse = saved(tmp_path / "a.pt", {"weight": torch.eye(500)}), tmp_path / "a.sparse.safetensors"
    assert main(["convert", str(source), str(sparse)]) == 0
    assert f"{sparse.stat().st_size / 1e6:.1%} of the dense 1 MB" in inspect(sparse)
    assert main(["diff", str(source), str(sparse)]) == 0
