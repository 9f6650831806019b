import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

from weightsmith.errors import WeightsmithError
from weightsmith.models.data import open_data, samples_of
from weightsmith.models.inputs import fit_samples, random_input
from weightsmith.schema.model import Input


def load_data(data, name, root):
    samples = open_data(data, name, root)
    return samples.take(range(samples.shape[0]))


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_large_file_is_read_a_few_samples_at_a_time(tmp_path, save):
    samples = np.arange(300 * 8000, dtype=">f4").reshape(300, 80, 100) % 251
    with open(tmp_path / "x", "wb") as file:
        save(file, samples)
    tracemalloc.start()
    opened = open_data("x", "x", tmp_path)
    batches = [opened.take(rows) for rows in ([0, 7], [8], [3])]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(np.concatenate(batches), samples[[0, 7, 8, 3]])
    assert peak < samples.nbytes / 4


def test_only_the_images_that_are_used_are_decoded(tmp_path):
    for name in "ac":
        Image.new("L", (4, 4), 255).save(tmp_path / f"{name}.png")
    (tmp_path / "b.png").write_bytes(b"no image")
    images = open_data({"images": "*.png"}, "x", tmp_path)
    assert images.shape == (3, 3, 4, 4) and images.take([2]).min() == 1
    with pytest.raises(WeightsmithError, match=r"b\.png can't be read"):
        images.take([1])


def test_arrays_come_from_npy_npz_or_a_function(tmp_path):
    samples = np.arange(6).reshape(3, 2)
    np.save(tmp_path / "big.npy", samples.astype(">i4"))
    np.savez(tmp_path / "one.npz", anything=samples)
    np.savez(tmp_path / "two.npz", label=samples + 1, x=samples)
    for data in ("big.npy", "one.npz", "two.npz", {"_target_": "torch.tensor", "data": samples.tolist()}):
        assert torch.from_numpy(load_data(data, "x", tmp_path)).tolist() == samples.tolist()


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.npz", lambda path: np.savez(path, a=[1], b=[2]), "a, b, and none is named 'x'"),
        ("a.npy", lambda path: np.save(path, np.array([{}])), "can't be read"),
        ("a.npy", lambda path: path.write_bytes(b""), "can't be read"),
        ("a.npy", lambda path: np.save(path, np.array(["text"])), "must be an array of numbers"),
        ("a.npy", lambda path: np.save(path, np.zeros((0, 2))), "must be an array of numbers"),
        ("a.npy", lambda path: np.save(path, np.array([[1.0], [np.nan]])), "holds NaN"),
    ],
)
def test_bad_data_is_named(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(WeightsmithError, match=message):
        load_data(name, "x", tmp_path)


def test_images_of_any_mode_and_size_are_resized_cropped_and_normalised(tmp_path):
    wide = np.zeros((20, 60, 3), np.uint8)
    wide[:, 15:45] = (255, 0, 51)
    Image.fromarray(wide).save(tmp_path / "a.png")
    Image.new("L", (9, 30), 255).save(tmp_path / "b.png")
    Image.fromarray(np.full((12, 12), 13107, np.uint16)).save(tmp_path / "c.png")
    spec = {"images": "*.png", "resize": 10, "crop": 8, "mean": [0.5], "std": [0.5, 0.5, 0.1]}
    images = load_data(spec, "x", tmp_path)
    expected = np.array([[1, -1, -3], [1, 1, 5], [-0.6, -0.6, -3]])[:, :, None, None]
    np.testing.assert_allclose(images, np.broadcast_to(expected, (3, 3, 8, 8)), atol=1e-5)
    with pytest.raises(WeightsmithError, match="differ in size"):
        load_data({"images": "*.png"}, "x", tmp_path)


def test_batches_wrap_around_and_named_axes_are_fitted():
    samples, spec = samples_of(np.arange(6).reshape(3, 2), "x"), Input(("batch", "length"), "int64")
    assert fit_samples(samples, spec, (2, 3), "x", [2, 3]).tolist() == [[4, 5, 4], [0, 1, 0]]
    assert fit_samples(samples, Input((2,)), (2,), "x", [2]).tolist() == [4, 5]
    with pytest.raises(WeightsmithError, match=r"\[3, 2\], which doesn't fit \['batch', 5\]"):
        fit_samples(samples, Input(("batch", 5)), (1, 5), "x", [0])


def test_fractions_are_not_cut_down_to_fit_an_integer_input():
    with pytest.raises(WeightsmithError, match="values that uint8 can't hold"):
        fit_samples(samples_of(np.array([[0.5]]), "x"), Input((1, 1), "uint8"), (1, 1), "x", [0])


def test_random_inputs_keep_to_their_range_and_differ_by_name_seed_and_draw():
    spec = Input((500,), "int64", range=(3, 6))
    drawn = [
        random_input(spec, (500,), *key).tolist()
        for key in (("a", 0, 0), ("b", 0, 0), ("a", 1, 0), ("a", 0, 1))
    ]
    assert set(drawn[0]) == {3, 4, 5}
    assert len(set(map(tuple, drawn))) == 4
    assert random_input(spec, (500,), "a", 0, 0).tolist() == drawn[0]
