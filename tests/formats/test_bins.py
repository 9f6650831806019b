import hashlib
import json

import numpy as np
import pytest
import torch

from tests.staging import Staged
from weightsmith.checkpoints.open import checkpoint_files, open_checkpoint
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.models.torch_interop import to_torch
from weightsmith.storage.paths import files_under


def staged(root, state, **options):
    torch.save(state, root / "last.pt")
    return Staged(root, {"source": {"path": "last.pt"}, "artifacts": {"bins": {"format": "bins", **options}}})


def index_of(bins):
    return json.loads((bins.path / "index.json").read_text())


def small():
    return {
        "fc.weight": torch.arange(6.0).reshape(2, 3),
        "fc.bias": torch.ones(2),
        "out.bias": torch.zeros(2),
    }


@pytest.mark.parametrize(
    ("tensor", "file"),
    [
        ("layer1.0.conv1.weight", "layer1-0-conv1.bin"),
        ("layer1.0.conv1.bias", "layer1-0-conv1.bias.bin"),
        ("layer1.0.bn1.running_mean", "layer1-0-bn1.running_mean.bin"),
        ("weight", "weight.bin"),
        ("aux.weight", "aux-.bin"),
        ("Con.bias", "Con-.bias.bin"),
        ("com1", "com1-.bin"),
        ("aux.0.weight", "aux-0.bin"),
        ("head.aux", "head.aux.bin"),
        ("pos_embed", "pos_embed.bin"),
        ("模型.weight", "模型.bin"),
        ("dense/kernel:0", "dense-kernel-0.bin"),
        ("../../up.weight", "------up.bin"),
        ("C:\\x.a/b", "C--x.a-b.bin"),
        ("index.json", "index.json.bin"),
    ],
)
def test_names(tmp_path, tensor, file):
    bins = staged(tmp_path, {tensor: torch.ones(2)})
    bins.check()
    assert set(files_under(tmp_path / "staged")) == {f"bins/bins/{file}", "bins/bins/index.json"}
    assert index_of(bins) == {
        "format": "weightsmith.bins",
        "version": 1,
        "files": [{"file": file, "tensor": tensor, "dtype": "float32", "shape": [2]}],
    }


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (
            ["a.b.weight", "a-b.weight"],
            r"'a\.b\.weight' and 'a-b\.weight' would both be written to a-b\.bin\.",
        ),
        (["fc", "fc.weight"], "would both be written"),
        (["FC.weight", "fc.weight"], "ignores letter case"),
        (["\u00e9.weight", "e\u0301.weight"], "would both be written"),
        (["模" * 90], "more than 255 bytes"),
    ],
)
def test_names_that_no_folder_can_hold_are_refused(tmp_path, names, message):
    with pytest.raises(WeightsmithError, match=message):
        staged(tmp_path, {name: torch.ones(1) for name in names})


@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("dtype", [None, "float16", "bfloat16"])
def test_floats_are_float32_in_c_order_unless_dtype_says_otherwise(tmp_path, source, dtype):
    weight = torch.randn(5, 7, generator=torch.Generator().manual_seed(0)).to(source).T
    bins = staged(tmp_path, {"fc.weight": weight}, dtype=dtype)
    bins.check()
    expected = weight.to(getattr(torch, dtype or "float32")).contiguous()
    assert (bins.path / "fc.bin").read_bytes() == expected.view(torch.uint8).numpy().tobytes()
    assert index_of(bins)["files"][0]["dtype"] == (dtype or "float32")


def test_integers_and_what_keep_dtype_names_stay_as_they_are(tmp_path):
    state = {"steps": torch.tensor(2**24 + 1), "mask": torch.tensor([True]), "table": torch.ones(2).double()}
    bins = staged(tmp_path, state, keep_dtype=["table"])
    assert [entry["dtype"] for entry in index_of(bins)["files"]] == ["int64", "bool", "float64"]
    assert np.fromfile(bins.path / "steps.bin", "<i8").tolist() == [2**24 + 1]


def test_a_double_too_large_for_float32_is_an_error(tmp_path):
    with pytest.raises(WeightsmithError, match="overflows float32"):
        staged(tmp_path, {"w": torch.tensor([1e300], dtype=torch.float64)})


def test_ties_and_empty_tensors_have_files_and_other_entries_are_listed(tmp_path):
    tied = torch.ones(3)
    bins = staged(
        tmp_path, {"a.weight": tied, "b.weight": tied, "none": torch.ones(0), "a._extra_state": "x"}
    )
    assert list(bins.failures()) == ["state-left-out"]
    assert [(bins.path / file).stat().st_size for file in ("a.bin", "b.bin", "none.bin")] == [12, 12, 0]
    assert bins.details["left_out"] == ["a._extra_state"]


def edit_index(old, new):
    return lambda path: (path / "index.json").write_text((path / "index.json").read_text().replace(old, new))


def misname(path):
    edit_index("out.bias.bin", "other.bin")(path)
    (path / "out.bias.bin").rename(path / "other.bin")


def swap(path):
    first, second = path / "fc.bias.bin", path / "out.bias.bin"
    ones, zeros = first.read_bytes(), second.read_bytes()
    first.write_bytes(zeros)
    second.write_bytes(ones)
    text = (path / "index.json").read_text()
    swapped = text.replace(first.name, "@").replace(second.name, first.name).replace("@", second.name)
    (path / "index.json").write_text(swapped)


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: (path / "fc.bin").write_bytes(bytes(24)), r"values of fc\.weight"),
        (lambda path: (path / "fc.bin").write_bytes(bytes(20)), r"fc\.bin has 20 bytes"),
        (lambda path: (path / "fc.bias.bin").write_bytes(bytes(12)), r"fc\.bias\.bin has 12 bytes"),
        (lambda path: (path / "fc.bin").unlink(), r"fc\.bin can't be read"),
        (lambda path: (path / "stray.bin").touch(), r"stray\.bin"),
        (edit_index("[2, 3]", "[3, 2]"), r"is float32 \[3, 2\]"),
        (misname, r"other\.bin"),
        (swap, r"fc\.bias\.bin"),
    ],
)
def test_a_wrong_folder_fails_the_check(tmp_path, spoil, message, alone):
    bins = staged(tmp_path, small())
    spoil(bins.path)
    with pytest.raises(CheckError, match=message):
        bins.check(alone)


@pytest.mark.parametrize("resave", [False, True])
def test_the_folder_is_a_checkpoint(tmp_path, resave):
    state = {f"layer{number}.weight": torch.full((2, 2), float(number)) for number in range(100)}
    bins = staged(tmp_path, state)
    if resave:
        text = json.dumps(index_of(bins), sort_keys=True, indent=2)
        (bins.path / "index.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    checkpoint = open_checkpoint(bins.path)
    assert checkpoint.container == "bins"
    assert sorted(checkpoint_files(bins.path)) == sorted(checkpoint.files) == sorted(bins.path.iterdir())
    assert list(checkpoint.tree) == list(state)
    assert all(torch.equal(to_torch(tensor), state[name]) for name, tensor in checkpoint.tree.items())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "has version 2"),
        ("]\n}", "", "index.json is corrupt"),
        ('"fc.bin"', '"../fc.bin"', "not inside the folder"),
        ('"tensor": "out.bias"', '"tensor": "fc.bias"', "lists a tensor twice"),
        ("float32", "float31", "unknown dtype"),
        ("[2, 3]", "[-2, -3]", "something other than sizes"),
        ("[2, 3]", '"six"', "wrong list of files"),
    ],
)
def test_a_damaged_index_is_explained(tmp_path, old, new, message):
    bins = staged(tmp_path, small())
    edit_index(old, new)(bins.path)
    with pytest.raises(WeightsmithError, match=message):
        open_checkpoint(bins.path)


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(None, "1d384adc2282e19f98472f78805b1a0a"), ("float16", "5e710bfa628cfbf84e6f4c2ac105caf9")],
)
def test_bytes_are_pinned(tmp_path, dtype, expected):
    ramp = torch.arange(-150_000, 150_000, dtype=torch.float64).reshape(500, 600).T / 7
    state = {"a.0.weight": ramp, "a.0.bias": ramp[0].float().bfloat16(), "a.1.steps": torch.tensor(70_000)}
    files = sorted(staged(tmp_path, state, dtype=dtype).path.iterdir())
    digest = hashlib.sha256(b"".join(path.name.encode() + path.read_bytes() for path in files))
    assert digest.hexdigest()[:32] == expected


@pytest.mark.parametrize(
    ("dtype", "is_copy"), [(torch.float16, True), (torch.float32, True), (torch.float64, False)]
)
def test_rounded_doubles_are_not_checked_as_a_copy(tmp_path, dtype, is_copy):
    bins = staged(tmp_path, {"w": torch.tensor([0.1], dtype=dtype)})
    assert bins.format.check_plan(bins.materials, bins.path, bins.details).copies_source == is_copy
