"""`samples` and `labels`: what the checks make of them."""

import json

import numpy as np
import onnx
import pytest
import soundfile
import torch
import transformers
from PIL import Image

from tests.kinds.tiny import save, staged, tokenizer
from weightsmith.checks.cases import Cases
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.models.audio import read_sound

ONNX = {"format": "onnx"}


def test_accuracy_on_pairs_of_texts_is_the_librarys_own(tmp_path):
    model = save(tmp_path / "hf", "BertForSequenceClassification", tokenizer(), num_labels=3)
    rows = [{"a": "xyz"[n % 3] * (1 + n % 5), "b": f"{n * 37}", "label": n % 3} for n in range(9)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    chosen = [model(**tokenizer()(row["a"], row["b"], return_tensors="pt")).logits.argmax() for row in rows]
    right = sum(int(each) == row["label"] for each, row in zip(chosen, rows, strict=True))
    artifacts = {
        "int8": ONNX | {"from": "fp32", "quantize": "static", "check": {"accuracy_drop": 0.5}},
        "fp32": ONNX,
    }
    samples = {"text": "a.jsonl", "column": ["a", "b"]}
    built = staged(tmp_path, None, samples=samples, labels="label", artifacts=artifacts, name="int8")
    results = built.check()
    assert [warning["code"] for warning in results["warnings"]] == ["weak-gate"]
    assert results["outputs"]["samples"] == 9
    assert results["accuracy"]["source"] == pytest.approx(right / 9, abs=1e-3)
    assert (built.path / "tokenizer.json").read_bytes() == (tmp_path / "hf/tokenizer.json").read_bytes()


def test_images_go_through_the_models_processor(tmp_path):
    processor = transformers.ViTImageProcessorPil(
        size={"height": 16, "width": 16}, image_mean=[0.1, 0.5, 0.9]
    )
    save(tmp_path / "hf", "ViTForImageClassification", processor)
    pictures = [
        Image.fromarray(np.random.RandomState(n).randint(256, size=(9, 30, 3), dtype="u1")) for n in (0, 1)
    ]
    for index, picture in enumerate(pictures):
        (tmp_path / f"photos/class{index}").mkdir(parents=True)
        picture.save(tmp_path / f"photos/class{index}/a.png")
    half = {"format": "native", "dtype": "float16", "check": {"accuracy_drop": 0}}
    built = staged(tmp_path, half, samples={"images": "photos/*/*.png"}, labels="folders")
    assert built.check()["outputs"]["samples"] == 2
    expected = processor(pictures, return_tensors="pt").pixel_values
    torch.testing.assert_close(built.materials.model().example().inputs["pixel_values"], expected)
    with pytest.raises(WeightsmithError, match="this model takes images"):
        staged(tmp_path, half, samples={"audio": "photos/*/*.png"}, labels="folders").check()


def test_sounds_are_mixed_down_and_resampled(tmp_path):
    save(tmp_path / "hf", "Wav2Vec2ForCTC", transformers.Wav2Vec2FeatureExtractor())
    for name, rate, seconds in (("a.wav", 44_100, 0.5), ("b.flac", 8_000, 0.25)):
        tone = np.sin(2 * np.pi * 200 * np.arange(rate * seconds) / rate) / 2
        soundfile.write(tmp_path / name, np.stack([tone, tone], axis=1), rate)
        expected = np.sin(2 * np.pi * 200 * np.arange(16_000 * seconds) / 16_000) / 2
        np.testing.assert_allclose(
            read_sound(name, tmp_path, 16_000)[0, 200:-200], expected[200:-200], atol=1e-3
        )
    results = staged(tmp_path, {"format": "native", "dtype": "float16"}, samples={"audio": "[ab].*"}).check()
    assert (results["outputs"]["samples"], results["outputs"]["real"]) == (2, True)
    with pytest.raises(WeightsmithError, match="can't be read as sound"):
        read_sound("hf/config.json", tmp_path, 16_000)


def test_what_the_recipe_writes_wins(tmp_path):
    save(tmp_path / "hf", "BertForSequenceClassification")
    tokenizer().save_pretrained(tmp_path / "words")
    inputs = {
        "token_type_ids": None,
        "input_ids": {"shape": ["batch_size", "sequence_length"], "dtype": "int32"},
    }
    artifact = ONNX | {"inputs": inputs, "dynamic": ["batch_size"]}
    built = staged(tmp_path, artifact, {"files": "words"}, dims={"sequence_length": 12})
    assert built.check()["outputs"]["real"]
    assert built.details["graphs"]["model"]["inputs"] == [
        {"name": "input_ids", "dtype": "int32", "shape": ["batch_size", 12]},
        {"name": "attention_mask", "dtype": "int64", "shape": ["batch_size", 12]},
    ]


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    save((root := tmp_path_factory.mktemp("decoder")) / "hf", "GPT2LMHeadModel", tokenizer())
    built = staged(root, ONNX | {"check": {"samples": 4}})
    return built, (built.path / "model.onnx").read_bytes()


def changed(model, name, operator, constant):
    """Let the graph see `operator(input, constant)` in an input's place."""
    for node in model.graph.node:
        node.input[:] = ["changed" if each == name else each for each in node.input]
    model.graph.initializer.append(onnx.numpy_helper.from_array(constant, "constant"))
    model.graph.node.insert(0, onnx.helper.make_node(operator, [name, "constant"], ["changed"]))
    return model


@pytest.mark.parametrize(
    "change",
    [
        ("attention_mask", "Max", np.array(1, np.int64)),
        ("position_ids", "Min", np.array(5, np.int64)),
        ("past_key_values.1.value", "Mul", np.array(0, np.float32)),
    ],
    ids=lambda change: change[0],
)
def test_a_decoder_that_ignores_padding_positions_or_its_cache_fails(decoder, change):
    built, good = decoder
    onnx.save(changed(onnx.load_from_string(good), *change), built.path / "model.onnx")
    with pytest.raises(CheckError, match="relative L2 error"):
        built.check(alone=True)


def test_a_check_generates_the_tokens_that_the_library_would(decoder):
    built, _ = decoder
    graph = built.materials.for_graph("model").model()
    steps = [case for case, _ in Cases(graph, cases=[graph.example()])]
    prompt = {name: steps[0].inputs[name] for name in ("input_ids", "attention_mask")}
    assert steps[0].inputs["past_key_values.0.key"].numel() == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(built.root / "hf")
    expected = model.generate(**prompt, max_new_tokens=3, eos_token_id=None)[:, -3:]
    assert torch.equal(torch.cat([case.inputs["input_ids"] for case in steps[1:]], dim=1), expected)
