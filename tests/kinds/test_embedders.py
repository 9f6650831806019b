"""Folders of sentence-transformers: the graph's `sentence_embedding`, and the checks that judge it."""

import json
import re
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import transformers
from onnx import helper, numpy_helper

from tests.kinds import tiny
from tests.kinds.embedders import TEXTS, encode, save_new, save_old, write_json
from tests.kinds.test_init import init
from tests.release.cards import run_staged
from weightsmith.engine.phrases import gate_phrases
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.models.kinds.transformers import embedder

ONNX = {"format": "onnx", "exporter": "torchscript", "check": {"samples": 4}}
INT8 = ONNX | {"quantize": "dynamic"}
ASKED = {"task": "sentence-similarity"}
BOTH = ["last_hidden_state", "sentence_embedding"]


def staged(root, *arguments, **keys):
    shutil.rmtree(root / "staged", ignore_errors=True)
    return tiny.staged(root, *arguments, **keys)


def answers(folder, prompt=""):
    """The graph's outputs by name, for a consumer that has only the folder's tokenizer."""
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer([prompt + text for text in TEXTS], padding=True, truncation=True, return_tensors="np")
    results = session.run(None, {each.name: tokens[each.name] for each in session.get_inputs()})
    return dict(zip((each.name for each in session.get_outputs()), results, strict=True))


def outputs_of(root, options=None, **keys):
    """The outputs that are compared, without the cost of an export."""
    built = staged(root, {"format": "native"}, options, **keys)
    return list(built.artifact.job.spec.outputs), built.materials


def refusal(root, options=None, **keys):
    _, materials = outputs_of(root, options, **keys)
    try:
        materials.kind().validate_export(materials.session().reference().module)
    except WeightsmithError as error:
        return str(error)
    return None


def shift(file, output, by):
    """Add a constant to every other channel of one output, and leave the others as they are."""
    model = onnx.load(file)
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = ["unshifted" if name == output else name for name in names]
    width = model.graph.output[BOTH.index(output)].type.tensor_type.shape.dim[-1].dim_value or 32
    model.graph.initializer.append(numpy_helper.from_array(np.float32([by, 0] * (width // 2)), "shift"))
    model.graph.node.append(helper.make_node("Add", ["unshifted", "shift"], [output]))
    onnx.save(model, file)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("exporter", "settings"),
    [
        ("dynamo", {"pooling": ("cls", "max", "mean", "weightedmean", "lasttoken"), "truncate_dim": 8}),
        ("torchscript", {"name": "LlamaModel", "pooling": "lasttoken", "padding": "left"}),
        ("torchscript", {"name": "T5EncoderModel", "prompts": {"q": "q: "}, "default_prompt_name": "q"}),
    ],
)
def test_the_graph_gives_what_the_library_encodes(tmp_path, exporter, settings):
    save_new(tmp_path / "hf", **settings)
    built = staged(tmp_path, ONNX | {"exporter": exporter})
    assert not built.warnings()
    found = answers(built.path, "q: " if "prompts" in settings else "")
    assert list(found) == BOTH
    np.testing.assert_allclose(found["sentence_embedding"], encode(tmp_path / "hf"), atol=1e-5)


@pytest.mark.slow
def test_an_older_folder_with_its_length_limit_and_the_class_of_its_pretraining(tmp_path):
    save_old(tmp_path / "hf", "BertForMaskedLM")
    built = staged(tmp_path, ONNX)
    assert not built.warnings()
    np.testing.assert_allclose(answers(built.path)["sentence_embedding"], encode(tmp_path / "hf"), atol=1e-5)
    # Unlike a lossy file's, its token states are held to the tolerance.
    shift(built.path / "model.onnx", "last_hidden_state", 0.01)
    with pytest.raises(CheckError, match="output 'last_hidden_state'"):
        built.check()


@pytest.mark.slow
def test_a_half_folder_is_judged_by_its_embedding_too(tmp_path):
    save_new(tmp_path / "hf")
    built = staged(tmp_path, {"format": "native", "dtype": "float16", "check": {"cosine": 0.999}})
    assert built.check()["cosine"]["similarity"] < 1
    np.testing.assert_allclose(run_staged(built)["model"].encode(TEXTS), encode(tmp_path / "hf"), atol=5e-3)


@pytest.mark.slow
def test_a_lossy_file_is_judged_by_its_embedding(tmp_path):
    save_old(tmp_path / "hf", hidden_size=32, intermediate_size=64)
    with pytest.raises(CheckError, match=r"mean cosine similarity 0\.99") as asked:
        staged(tmp_path, INT8).check()
    assert "top-1" not in str(asked.value)
    tolerance = float(re.search(r"tolerance: ([\d.]+)", str(asked.value))[1])

    for gate, failure in [({"tolerance": tolerance}, "'sentence_embedding'"), ({"cosine": 0.99}, "cosine")]:
        built = staged(tmp_path, INT8 | {"check": {"samples": 4} | gate})
        file = built.path / "model.onnx"
        good = file.read_bytes()
        shift(file, "last_hidden_state", 0.3)
        checks = built.check()
        assert checks["outputs"]["error"] < tolerance and gate_phrases(checks)[0].startswith("cosine 0.99")
        file.write_bytes(good)
        shift(file, "last_hidden_state", 3)
        assert "last_hidden_state" in built.failures()["outlier"]
        file.write_bytes(good)
        shift(file, "sentence_embedding", 0.1)
        with pytest.raises(CheckError, match=failure):
            built.check()


def custom_module(folder):
    (folder / "mine.py").write_text("raise SystemExit")
    modules = json.loads((folder / "modules.json").read_text())
    write_json(folder / "modules.json", [*modules, {"path": "3_Mine", "type": "mine.Mine"}])


def prompt_left_out(folder):
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 16, "include_prompt": False})
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"query": "query: "}})


def sparse(folder):
    write_json(folder / "config_sentence_transformers.json", {"model_type": "SparseEncoder"})


def pooler_output(folder):
    call = {"text": {"method": "forward", "method_output_name": "pooler_output"}}
    write_json(folder / "sentence_bert_config.json", {"modality_config": call})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (custom_module, "mine.Mine is code"),
        (prompt_left_out, "leaves the prompt out"),
        (sparse, "SparseEncoder"),
        (pooler_output, "first module"),
        (None, "pip install sentence-transformers"),
    ],
)
def test_what_a_graph_cannot_give_is_refused_if_it_is_asked_for(tmp_path, monkeypatch, change, cause):
    save_old(tmp_path / "hf")
    if change:
        change(tmp_path / "hf")
    else:
        monkeypatch.setattr(embedder, "library_version", lambda name: None)
    assert outputs_of(tmp_path)[0] == ["last_hidden_state"]
    assert refusal(tmp_path) is None
    assert cause in refusal(tmp_path, ASKED)
    assert refusal(tmp_path, ASKED, outputs=["last_hidden_state"]) is None


@pytest.mark.slow
def test_a_graph_without_the_embedding_says_why(tmp_path):
    save_old(tmp_path / "hf")
    prompt_left_out(tmp_path / "hf")
    built = staged(tmp_path, {"format": "onnx", "check": {"samples": 2}})
    assert "leaves the prompt out" in built.notes()["left-out-component"]


def test_a_graph_never_lacks_a_cross_encoders_modules_in_silence(tmp_path):
    tiny.save(tmp_path / "hf", "LlamaForCausalLM", tiny.tokenizer())
    parts = {"": "Transformer", "1_LogitScore": "LogitScore"}
    modules = [{"path": path, "type": f"sentence_transformers.{name}"} for path, name in parts.items()]
    write_json(tmp_path / "hf/modules.json", modules)
    write_json(tmp_path / "hf/config_sentence_transformers.json", {"model_type": "CrossEncoder"})
    recipe, comments = init(tmp_path)
    assert list(recipe["artifacts"]) == ["half"] and "LogitScore" in comments
    assert "LogitScore" in refusal(tmp_path)

    _, materials = outputs_of(tmp_path, {"task": "text-generation"})
    kind = materials.kind()
    kind.validate_export(materials.session().reference().module)
    assert "LogitScore" in kind.left_out_of_exports()[0]

    write_json(tmp_path / "hf/modules.json", modules[:1])
    assert refusal(tmp_path) is None


@pytest.mark.slow
def test_a_dense_module_without_its_weights_is_refused(tmp_path):
    save_new(tmp_path / "hf")
    (tmp_path / "hf/2_Dense/model.safetensors").unlink()
    assert "fails on its modules" in refusal(tmp_path)


@pytest.mark.slow
def test_what_the_recipe_writes_still_holds(tmp_path):
    save_old(tmp_path / "hf")
    assert outputs_of(tmp_path, outputs=["last_hidden_state", "pooler_output"])[0][1] == "pooler_output"
    assert outputs_of(tmp_path, outputs=["sentence_embedding"])[0] == ["sentence_embedding"]
    inputs = {"input_ids": {"shape": ["batch", 9], "dtype": "int64"}}
    built = staged(tmp_path, {"format": "native", "dtype": "float16"}, inputs=inputs)
    assert list(built.artifact.job.spec.outputs) == BOTH and not built.warnings()
    save_old(tmp_path / "hf", "BertForSequenceClassification")
    assert outputs_of(tmp_path)[0] == ["logits"]
