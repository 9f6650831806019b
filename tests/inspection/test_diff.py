import json

import pytest
import torch
from safetensors.torch import save_file

from tests.checkpoints.oracle import network, saved
from tests.checkpoints.test_containers import pack
from weightsmith.cli.main import main
from weightsmith.tensors.tensor import CHUNK

NAN, INF = torch.nan, torch.inf


@pytest.fixture
def diff(tmp_path, capsys):
    """The exit status, and the report or the text."""

    def run(a, b, *words):
        paths = [
            each if isinstance(each, str) else str(saved(tmp_path / name, each))
            for name, each in (("a", a), ("b", b))
        ]
        code = main(["diff", *paths, *words])
        output = capsys.readouterr()
        if "--json" in words:
            return code, json.loads(output.out, parse_constant=pytest.fail)
        return code, output.out + output.err

    return run


def test_the_container_the_order_and_wrappers_do_not_count(tmp_path, diff):
    state = network().state_dict()
    training = {"epoch": 1, "net": {f"module.{name}": tensor for name, tensor in state.items()}}
    save_file(state, tmp_path / "b.safetensors")
    code, text = diff(training, str(tmp_path / "b.safetensors"))
    assert (code, text.splitlines()[-1]) == (0, "Equal. Of 8 tensors: 8 identical.")
    assert diff(training, state, "--no-unwrap")[0] == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_distances_equal_torchs(diff, dtype):
    a = torch.randn(CHUNK + 7)
    b = a.to(dtype)
    gap = a.double() - b.double()
    relative = (gap.norm() / a.double().norm()).item()
    code, report = diff({"w": a}, {"w": b}, "--json")
    [row] = report["changed"]
    assert (code, row["max_abs"], row["differing"]) == (1, gap.abs().max().item(), gap.count_nonzero().item())
    assert row["relative_l2"] == pytest.approx(relative)
    assert diff({"w": a}, {"w": b}, "--tolerance", str(relative * 1.01))[0] == 0
    assert diff({"w": a}, {"w": b}, "--tolerance", str(relative * 0.99))[0] == 1


@pytest.mark.parametrize(
    ("a", "b", "dtype", "exact", "tolerant"),
    [
        ([1, NAN, INF], [1, NAN, INF], torch.float32, 0, 0),
        ([1, NAN, INF], [1.001, NAN, INF], torch.float32, 1, 0),
        ([1, 0], [1, -0.0], torch.float32, 1, 0),
        ([1, 2], [1, NAN], torch.float32, 1, 1),
        ([1, INF], [1, -INF], torch.float32, 1, 1),
        ([0, 0], [0, 1e-30], torch.float32, 1, 1),
        ([1e308, 1e308], [-1e308, 1e308], torch.float64, 1, 1),
        ([1e-300], [2e-300], torch.float64, 1, 1),
        ([2**60], [2**60 + 1], torch.int64, 1, 1),
        ([True], [False], torch.bool, 1, 1),
        ([1j], [-1j], torch.complex128, 1, 1),
        ([[1, 2]], [1, 2], torch.float32, 1, 1),
    ],
)
def test_awkward_values(diff, a, b, dtype, exact, tolerant):
    a, b = ({"w": torch.tensor(each, dtype=dtype)} for each in (a, b))
    assert diff(a, b)[0] == exact
    assert diff(a, b, "--json", "--tolerance", "0.01")[0] == tolerant


def test_every_kind_of_difference_is_named(diff):
    one = torch.ones(2)
    a = {"same": one, "slight": one, "gross": one, "shape": one, "gone\x1b": one, "_extra_state": 1}
    b = {"same": one, "slight": one * 1.5, "gross": one * 9, "shape": one[:1], "new": one, "_extra_state": 2}
    code, text = diff(a, b)
    assert code == 1
    assert [line.split()[0] for line in text.splitlines()[2:5]] == ["shape", "gross", "slight"]
    for part in ("shape [2] -> [1]", "only in A: gone\\x1b", "only in B: new", "differ: _extra_state"):
        assert part in text
    assert diff({"w": one, "_extra_state": 1}, {"w": one, "_extra_state": 2})[0] == 1


def test_places(diff):
    both = {"params": {"w": torch.ones(2)}, "params_ema": {"w": torch.zeros(2)}}
    code, text = diff(both, both)
    assert (code, "--weights or --weights-a" in text) == (2, True)
    assert diff(both, both, "--weights", "params")[0] == 0
    assert diff(both, both, "--weights", "params", "--weights-b", "params_ema")[0] == 1
    assert diff(both, both["params_ema"], "--weights-a", "params_ema")[0] == 0


def test_a_dict_with_its_ema_inside_is_compared_whole(diff):
    state = {"model.a.weight": torch.ones(2), "model_ema.aweight": torch.ones(2)}
    code, report = diff(state, state | {"model_ema.aweight": torch.zeros(2)}, "--json")
    assert (code, [row["name"] for row in report["changed"]]) == (1, ["model_ema.aweight"])


def test_mistakes_are_not_differences(tmp_path, diff):
    state = {"w": torch.ones(2)}
    (tmp_path / "m.onnx").write_bytes(b"\x08\x08\x12\x07pytorch")
    for words, cause in [
        ((str(tmp_path / "gone"),), "does not exist"),
        ((str(tmp_path / "m.onnx"),), "is an ONNX model and"),
        ((state, "--tolerance", "nan"), "0 or more"),
    ]:
        code, text = diff(state, *words)
        assert (code, cause in text) == (2, True)


def test_diff_and_inspect_take_urls(diff, tmp_path, capsys):
    url = saved(tmp_path / "far.pt", {"w": torch.ones(2)}).as_uri()
    code, report = diff(url, {"w": torch.zeros(2)}, "--json")
    assert (code, report["a"], report["changed"][0]["differing"]) == (1, url, 2)
    assert main(["inspect", url, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["path"], report["files"], report["bytes"]["weights"]) == (url, ["far.pt"], 8)


def test_members_of_archives(tmp_path, diff):
    old, new = {"weight": torch.ones(2)}, {"weight": torch.zeros(2)}
    files = {
        "old.pt": saved(tmp_path / "old.pt", old).read_bytes(),
        "new.pt": saved(tmp_path / "new.pt", new).read_bytes(),
    }
    tar, zipped = (str(pack(tmp_path / kind, kind, files)) for kind in ("tar", "zip"))
    code, text = diff(tar, zipped)
    assert (code, "--member" in text) == (2, True)
    code, text = diff(tar, zipped, "--member", "old.pt")
    assert (code, text.count("its member old.pt")) == (0, 2)
    code, report = diff(tar, tar, "--member", "old.pt", "--member-b", "new.pt", "--json")
    assert (code, report["members"]) == (1, ["old.pt", "new.pt"])
    assert diff(new, tar, "--member", "new.pt")[0] == 0
    assert diff(tar, new, "--member-a", "old.pt")[0] == 1
    assert "Did you mean 'new.pt'" in diff(tar, new, "--member", "new.pth")[1]
    assert "a checkpoint itself" in diff(new, tar, "--member-a", "new.pt")[1]
    assert "neither" in diff(new, new, "--member", "new.pt")[1]


def test_a_part_of_a_model_is_compared_and_named(tmp_path, diff):
    state = {"weight": torch.ones(2)}
    code, text = diff(state, str(saved(tmp_path / "model-00001-of-00002.bin", state)))
    assert (code, "B is one shard of several" in text) == (0, True)
