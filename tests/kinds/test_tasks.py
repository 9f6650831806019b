"""Each task's ONNX folder, run by onnxruntime beside the library's own model."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers

from tests.kinds.test_native import edit_json
from tests.kinds.tiny import TEXT, WORDS, save, staged, tokenizer
from weightsmith.errors import CheckError

ONNX = {"format": "onnx"}
TEXTS = ["a b", "Some more words."]


def run(file, **inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    assert {each.shape[0] for each in session.get_inputs()} <= {"batch_size", 1}
    values = session.run(None, {each.name: np.asarray(inputs[each.name]) for each in session.get_inputs()})
    return {each.name: value for each, value in zip(session.get_outputs(), values, strict=True)}


def input_names(file):
    return [each.name for each in onnx.load(file).graph.input]


def checked(built):
    results = built.check()
    assert "warnings" not in results
    return results["outputs"]


def assert_same(found, expected):
    for name, value in found.items():
        np.testing.assert_allclose(value, expected[name].detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "outputs"),
    [
        ("BertModel", ["last_hidden_state"]),
        ("BertForSequenceClassification", ["logits"]),
        ("BertForTokenClassification", ["logits"]),
        ("BertForQuestionAnswering", ["start_logits", "end_logits"]),
        ("BertForMaskedLM", ["logits"]),
    ],
)
def test_a_text_encoder(tmp_path, name, outputs):
    model = save(tmp_path / "hf", name, tokenizer())
    built = staged(tmp_path, ONNX)
    assert checked(built)["real"]
    inputs = transformers.AutoTokenizer.from_pretrained(built.path)(
        TEXTS, TEXTS[::-1], padding=True, return_tensors="pt"
    )
    found = run(built.path / "model.onnx", **inputs)
    assert input_names(built.path / "model.onnx") == ["input_ids", "attention_mask", "token_type_ids"]
    assert list(found) == outputs
    assert_same(found, model(**inputs))


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM", "MistralForCausalLM"])
def test_a_decoder_generates_from_an_empty_cache_with_padding(tmp_path, name):
    model = save(tmp_path / "hf", name, tokenizer())
    built = staged(tmp_path, ONNX)
    assert checked(built)["real"]
    file, prompt = built.path / "model.onnx", tokenizer()(TEXTS, padding=True, padding_side="left")
    ids, mask = np.array(prompt["input_ids"]), np.array(prompt["attention_mask"])
    expected = model.generate(
        torch.tensor(ids), attention_mask=torch.tensor(mask), max_new_tokens=5, eos_token_id=None,
        output_logits=True, return_dict_in_generate=True,
    ).logits  # fmt: skip
    past = empty_past(file, 0)
    assert list(past)[:2] == ["past_key_values.0.key", "past_key_values.0.value"]
    for logits in expected:
        positions = (mask.cumsum(1) - 1).clip(0)[:, -ids.shape[1] :]
        found = run(file, input_ids=ids, attention_mask=mask, position_ids=positions, **past)
        np.testing.assert_allclose(found["logits"][:, -1], logits, atol=1e-4)
        past = {name: found[name.replace("past_key_values", "present")] for name in past}
        ids, mask = found["logits"][:, -1:].argmax(-1), np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
    assert tables(file) == (1 if model.config.tie_word_embeddings else 2)


def empty_past(file, length):
    shapes = {
        each.name: [axis.dim_value for axis in each.type.tensor_type.shape.dim]
        for each in onnx.load(file).graph.input
        if each.name.startswith("past")
    }
    return {name: np.zeros((2, shape[1], length, shape[3]), np.float32) for name, shape in shapes.items()}


def tables(file):
    return sum(sorted(each.dims) == [16, WORDS] for each in onnx.load(file).graph.initializer)


def whisper_extractor():
    return transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)


@pytest.mark.parametrize("family", ["T5", "Bart", "Whisper"])
@pytest.mark.slow
def test_seq2seq_generates_with_one_merged_decoder(tmp_path, family):
    is_speech = family == "Whisper"
    model = save(
        tmp_path / "hf",
        f"{family}ForConditionalGeneration",
        whisper_extractor() if is_speech else tokenizer(),
    )
    built = staged(tmp_path, ONNX)
    checked(built)
    text = tokenizer()(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    inputs = {"input_features": torch.randn(2, 8, 100)} if is_speech else text
    encoded = {
        "encoder_hidden_states": run(built.path / "encoder_model.onnx", **inputs)["last_hidden_state"],
        "encoder_attention_mask": text["attention_mask"],
    }
    file, ids = built.path / "decoder_model_merged.onnx", torch.randint(WORDS, (2, 4))
    expected = model(**inputs, decoder_input_ids=ids).logits.detach()
    # For the first step, Optimum passes a placeholder of length 1, and transformers.js an empty one.
    for placeholder in (1, 0):
        past = empty_past(file, placeholder)
        for step in range(4):
            found = run(file, input_ids=ids[:, step, None], use_cache_branch=[step > 0], **encoded, **past)
            np.testing.assert_allclose(found["logits"][:, 0], expected[:, step], atol=1e-4)
            past = {name: found[name.replace("past_key_values", "present")] for name in past}
    assert list(past) == [
        f"past_key_values.0.{side}.{part}" for side in ("decoder", "encoder") for part in ("key", "value")
    ]
    assert tables(file) == 1


@pytest.mark.parametrize(
    ("options", "decoders"),
    [
        ({"merged": False}, ["decoder_model", "decoder_with_past_model"]),
        ({"cache": False}, ["decoder_model"]),
    ],
)
@pytest.mark.slow
def test_seq2seq_with_separate_decoders(tmp_path, options, decoders):
    save(tmp_path / "hf", "BartForConditionalGeneration", tokenizer())
    built = staged(tmp_path, ONNX | {"check": {"samples": 2}}, options)
    checked(built)
    assert sorted(file.stem for file in built.path.glob("*.onnx")) == [*decoders, "encoder_model"]
    assert input_names(built.path / "decoder_model.onnx") == [
        "input_ids", "encoder_hidden_states", "encoder_attention_mask",
    ]  # fmt: skip


def test_a_decoder_without_a_cache_or_a_tokenizer(tmp_path):
    save(tmp_path / "hf", "GPT2LMHeadModel")
    built = staged(tmp_path, ONNX, {"cache": False})
    assert not checked(built)["real"]
    assert input_names(built.path / "model.onnx") == ["input_ids", "attention_mask", "position_ids"]


def test_a_vit_whose_checkpoint_has_other_names_than_its_model(tmp_path):
    model = save(tmp_path / "hf", "ViTForImageClassification")
    built, pixels = staged(tmp_path, ONNX), torch.randn(3, 3, 16, 16)
    checked(built)
    assert_same(run(built.path / "model.onnx", pixel_values=pixels), model(pixels))


def test_detection_takes_any_size_where_its_processor_gives_any(tmp_path):
    processor = transformers.YolosImageProcessorPil(size={"shortest_edge": 48, "longest_edge": 96})
    model = save(tmp_path / "hf", "YolosForObjectDetection", processor)
    built, pixels = staged(tmp_path, ONNX), torch.randn(1, 3, 64, 48)
    checked(built)
    found = run(built.path / "model.onnx", pixel_values=pixels)
    assert list(found) == ["logits", "pred_boxes"]
    assert_same(found, model(pixels))


def test_ctc(tmp_path):
    model = save(tmp_path / "hf", "Wav2Vec2ForCTC", transformers.Wav2Vec2FeatureExtractor())
    built, sound = staged(tmp_path, ONNX), torch.randn(1, 5000)
    checked(built)
    assert_same(run(built.path / "model.onnx", input_values=sound), model(sound))


def test_padding_that_a_sliding_window_leaves_alone_is_not_compared(tmp_path):
    sizes = TEXT | {"num_hidden_layers": 2, "local_attention": 8}
    save(tmp_path / "hf", "ModernBertForMaskedLM", tokenizer(), **sizes)
    built = staged(tmp_path, {"format": "native", "dtype": "float16", "check": {"samples": 4}})
    assert not built.warnings()
    edit_json(built.path / "config.json", local_attention=16, sliding_window=8)
    with pytest.raises(CheckError, match="relative L2 error"):
        built.check(alone=True)
