"""Which class a label stands for, and the labels that are refused."""

import numpy as np
import pytest
import torch

from tests.kinds.tiny import save, staged, tokenizer
from weightsmith.checks.classes import Predictions
from weightsmith.checks.labels import Classes, column_labels, folder_labels
from weightsmith.errors import WeightsmithError
from weightsmith.models.data import samples_of
from weightsmith.models.inputs import Case
from weightsmith.schema.model import ModelSpec


def named(*names):
    return Classes(len(names), {name: index for index, name in enumerate(names)})


MOODS = named("BAD", "GOOD")
STARS = named("1", "2", "3", "4", "5")


def of_column(cells, classes):
    column = {f"line {number}": cell for number, cell in enumerate(cells, 2)}
    return column_labels(column, "a.csv", classes).tolist()


def of_folders(folders, classes):
    return folder_labels([f"val/{name}/a.png" for name in folders], classes).tolist()


@pytest.mark.parametrize(
    ("cells", "classes", "expected"),
    [
        (["good", " 0", "1.0", "1,0", 0, "1.000e+00"], MOODS, [1, 0, 1, 1, 0, 1]),
        (["True", "FALSE", True], MOODS, [1, 0, 1]),
        (["TRUE", False], named("true", "false"), [0, 1]),
        (["1", "5.0", 3], STARS, [0, 4, 2]),
        (["-1", "+1"], named("-1", "1"), [0, 1]),
        (["0", "1"], named("0", "1"), [0, 1]),
        (["None", "NA"], named("NA", "none"), [1, 0]),
        (["7"], Classes(8), [7]),
    ],
)
def test_a_column_holds_names_indexes_or_truth_values(cells, classes, expected):
    assert of_column(cells, classes) == expected


@pytest.mark.parametrize(
    ("cells", "classes", "message"),
    [
        (["1", "-1", "-1"], MOODS, r"'-1' \(a.csv, line 3\) is no class.*1 \(GOOD\)"),
        (["-100", "2", "so-so"], MOODS, r"'-100' .* '2' .* 'so-so' .* are no class"),
        (["True"], Classes(3), "'True' .* is no class"),
        (["yes"], named("Yes", "YES"), "'yes' .* is no class"),
        (["1", "NA", "", None], MOODS, "no label in line 3, line 4, line 5"),
        (["0", "1", "4"], STARS, r"'1' in a.csv is the name of class 0, but .* indexes.*\.npy"),
        (["1", "4"], STARS, "doesn't settle"),
        (["0", "1", "5"], STARS, "doesn't settle"),
        (["0", "5"], STARS, "doesn't settle"),
        (["0", "1"], named("1", "0"), "doesn't settle"),
    ],
)
def test_a_column_that_is_refused(cells, classes, message):
    with pytest.raises(WeightsmithError, match=message):
        of_column(cells, classes)


def test_folders_go_by_the_models_names_or_else_by_their_order():
    assert of_folders(["cat", "dog"], named("Dog", "Fox", "Cat")) == [2, 0]
    assert of_folders(["n02", "n01"], named("cat", "dog")) == [1, 0]
    assert of_folders([f"{number:02}" for number in range(11)], Classes(11)) == list(range(11))


@pytest.mark.parametrize(
    ("folders", "classes", "message"),
    [
        (["n01", "n03"], named("cat", "dog", "fox"), "2 folders .* 3 classes"),
        (["cats", "dog"], named("dog", "cat"), "the folder 'cats' is no class"),
        (range(5), STARS, "the folder '0' is no class"),
        (range(11), Classes(11), "'10' may be the class of that number, or class 2"),
    ],
)
def test_folders_that_are_refused(folders, classes, message):
    with pytest.raises(WeightsmithError, match=message):
        of_folders(folders, classes)


def accuracy(labels, output):
    """Of an output for one sample with four tokens."""
    case = Case({}, {"x": torch.zeros(1, 4)}, (0,))
    predictions = Predictions.for_model(ModelSpec("model"), case, {"y": output}, samples_of(labels, "labels"))
    predictions.add(case, output, output)
    return predictions.accuracies()[0]


def test_only_the_usual_marks_of_pixels_and_tokens_are_skipped():
    chosen = torch.tensor([[0, 1, 2, 2]])
    scores = torch.eye(300)[chosen]
    labels = np.array([[0, 2, -100, 255]])
    assert accuracy(labels, scores[..., :3]) == accuracy(labels, chosen) == 1 / 2
    assert accuracy(labels, scores) == 1 / 3
    with pytest.raises(WeightsmithError, match="-1, 3 are no class"):
        accuracy(np.array([[0, 3, -1, 255]]), scores[..., :3])


def test_negative_rows_are_not_dropped_from_an_accuracy(tmp_path):
    save(tmp_path / "hf", "BertForSequenceClassification", tokenizer())
    (tmp_path / "a.csv").write_text("text,label\na,1\nb,-1\n")
    artifact = {"format": "native", "check": {"accuracy_drop": 0}}
    built = staged(tmp_path, artifact, samples={"text": "a.csv", "column": "text"}, labels="label")
    with pytest.raises(WeightsmithError, match=r"'-1' \(a.csv, line 3\) is no class"):
        built.check()
