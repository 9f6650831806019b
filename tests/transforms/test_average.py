import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.optim.swa_utils import AveragedModel

from weightsmith.engine.convert import convert
from weightsmith.errors import WeightsmithError


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def averaged(tmp_path, first, *settings):
    convert(first, tmp_path / "out.pt", settings)
    return torch.load(tmp_path / "out.pt")


def net(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(600, 500), torch.nn.BatchNorm1d(500))
    for _ in range(seed):
        model(torch.randn(4, 600))
    return model


def test_a_glob_gives_the_mean_of_swa_with_the_counters_of_the_highest_number(tmp_path):
    swa = AveragedModel(net(0), use_buffers=True)
    for epoch in (10, 2, 9):
        torch.save({"model": torch.nn.DataParallel(net(epoch)).state_dict()}, f"epoch_{epoch}.pt")
        swa.update_parameters(net(epoch))
    found = averaged(tmp_path, "epoch_*.pt")
    assert found.pop("1.num_batches_tracked") == 10
    wanted = {name: value for name, value in swa.module.state_dict().items() if value.is_floating_point()}
    torch.testing.assert_close(dict(found), wanted)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.complex64])
def test_shares_are_summed_in_double_precision(tmp_path, dtype):
    torch.manual_seed(0)
    parts = [(torch.randn(300_000) * 9000).to(dtype) for _ in range(3)]
    for index, part in enumerate(parts):
        torch.save({"w": part}, f"{index}.pt")
    found = averaged(tmp_path, "0.pt", "source.average=[{path: 1.pt, share: 4}, {path: 2.pt, share: 2}]")
    a, b, c = (part.to(torch.complex128 if dtype.is_complex else torch.float64) for part in parts)
    torch.testing.assert_close(found["w"], ((a + 4 * b + 2 * c) / 7).to(dtype), rtol=0, atol=0)


def test_containers_orders_and_precisions_may_differ_and_ties_stay(tmp_path):
    one, three = torch.ones(2), torch.full((2,), 3.0)
    torch.save({"a": one, "b": one, "c": one.half()}, "1.pt")
    torch.save({"c": three.bfloat16(), "b": three, "a": three}, "2.pt")
    found = averaged(tmp_path, "1.pt", "source.average=[1.pt, 2.pt]")
    assert found["a"].data_ptr() == found["b"].data_ptr()
    assert found["c"].dtype == torch.float32 and found["c"].tolist() == [2, 2]
    save_file({"a": one * 5, "b": one * 2, "c": one}, "3.safetensors")
    convert("[123].*", tmp_path / "out.safetensors")
    assert [value[0] for _, value in sorted(load_file("out.safetensors").items())][:2] == [3, 2]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"a": torch.ones(2)}, "2.pt lacks 'b', which 1.pt has"),
        ({"a": torch.ones(2), "b": torch.ones(2), "c": torch.ones(2)}, "1.pt lacks 'c', which 2.pt has"),
        (
            {"a": torch.ones(2), "b": torch.ones(3)},
            r"'b' is float32 \[3\] in 2.pt, but float32 \[2\] in 1.pt",
        ),
        ({"a": torch.ones(2), "b": torch.ones(2).long()}, "'b' is int64"),
    ],
)
def test_checkpoints_of_another_model_are_refused(tmp_path, other, message):
    torch.save({"a": torch.ones(2), "b": torch.ones(2)}, "1.pt")
    torch.save(other, "2.pt")
    with pytest.raises(WeightsmithError, match=message):
        averaged(tmp_path, "?.pt")


@pytest.mark.parametrize(
    ("first", "average", "message"),
    [
        ("1.pt", "['none*.pt']", "matches no file"),
        ("1.pt", "[3.pt]", "source.average: 3.pt does not exist"),
        ("1.pt", "['*.pt']", "1.pt and last.pt are one file"),
        ("1.pt", "[{path: 1.pt, share: 0}]", "must be above 0"),
        ("1.pt", f"[{{path: 1.pt, sha256: {'a' * 64}}}]", "1.pt has the SHA-256"),
        ("1.pt", "['memory://runs/*.pt']", "only local files"),
    ],
)
def test_mistakes_in_the_list_are_named(tmp_path, first, average, message):
    torch.save({"a": torch.ones(2)}, "1.pt")
    (tmp_path / "last.pt").symlink_to("1.pt")
    with pytest.raises(WeightsmithError, match=message):
        averaged(tmp_path, first, f"source.average={average}")
