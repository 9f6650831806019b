"""`init` leaves out what the library shows will fail, and writes the options that the rest needs."""

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file

from tests.kinds import families
from tests.kinds.test_native import edit_json
from tests.kinds.tiny import CONFIGS, IDS, TEXT, save, staged, tokenizer
from tests.staging import Staged
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.models.kinds.transformers import generation
from weightsmith.scaffold.kinds import kind_recipe

LLAMA4 = families.DECODER | {"num_local_experts": 2, "intermediate_size_mlp": 24}
SWITCH = CONFIGS["T5"] | {"num_decoder_layers": 1, "num_experts": 2}
SWITCH |= {"num_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 0}
MOONSHINE = IDS | {"hidden_size": 32, "intermediate_size": 24}
MOONSHINE |= {"encoder_num_hidden_layers": 1, "decoder_num_hidden_layers": 1}
SHARED_CACHE = families.DECODER | {
    "num_hidden_layers": 2,
    "num_kv_shared_layers": 1,
    "layer_types": ["full_attention"] * 2,
    "global_head_dim": 8,
    "vocab_size_per_layer_input": TEXT["vocab_size"],
    "hidden_size_per_layer_input": 4,
}


def init(root, folder="hf"):
    """The recipe, and its comments as one line."""
    text = kind_recipe("net", folder, root / folder, None, root)
    comments = [line.strip(" #") for line in text.splitlines() if line.strip().startswith("#")]
    return yaml.safe_load(text), " ".join(comments)


@pytest.mark.parametrize(
    ("name", "config", "reason"),
    [
        ("MambaForCausalLM", families.MAMBA, "one length only"),
        ("MambaModel", families.MAMBA, "one length only"),
        ("Mamba2ForCausalLM", families.MAMBA | {"num_heads": 4, "head_dim": 8, "n_groups": 1}, "one length"),
        ("BertForPreTraining", {}, "none of the tasks"),
        ("VideoMAEForVideoClassification", families.VISION, "none of the tasks"),
        ("GitForCausalLM", TEXT | {"vision_config": families.VISION}, "task: text-generation"),
        ("LayoutLMForTokenClassification", TEXT, "takes `bbox`"),
        ("MarkupLMModel", TEXT, "takes `xpath_tags_seq`"),
        ("Llama4ForCausalLM", LLAMA4, "torch.polar"),
        ("SwitchTransformersForConditionalGeneration", SWITCH, "loops over the experts"),
    ],
)
def test_an_export_that_would_fail_is_left_out(tmp_path, name, config, reason):
    save(tmp_path / "hf", name, **config)
    recipe, comments = init(tmp_path)
    assert list(recipe["artifacts"]) == ["half"]
    assert "onnx is left out" in comments and reason in comments


@pytest.mark.parametrize(
    ("name", "config", "kind"),
    [
        ("Lfm2ForCausalLM", families.RECURRENT["Lfm2ForCausalLM"], {"name": "transformers", "cache": False}),
        ("Gemma4ForCausalLM", SHARED_CACHE, {"name": "transformers", "cache": False}),
        ("MoonshineForConditionalGeneration", MOONSHINE, {"name": "transformers", "merged": False}),
        ("MixtralForCausalLM", families.DECODER | {"num_local_experts": 2}, "transformers"),
        ("CLIPTextModelWithProjection", TEXT, "transformers"),
        ("T5ForConditionalGeneration", {}, "transformers"),
    ],
)
def test_one_that_can_work_stays(tmp_path, name, config, kind):
    save(tmp_path / "hf", name, **config)
    recipe, _ = init(tmp_path)
    assert (recipe["kind"], list(recipe["artifacts"])) == (kind, ["half", "onnx"])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "trust_remote_code: true"),
        ({"model_type": "newer\nsource: x"}, "Upgrade it"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized"),
    ],
)
def test_a_model_that_cannot_be_made_gets_only_its_weights(tmp_path, changes, reason):
    save(tmp_path / "hf", "BertModel")
    edit_json(tmp_path / "hf/config.json", **changes)
    (tmp_path / "hf/own.py").write_text("raise SystemExit('it was run')")
    recipe, comments = init(tmp_path)
    assert recipe["source"] == {"path": "hf"}
    assert list(recipe["artifacts"]) == ["weights"]
    assert "half and onnx are left out" in comments and reason in comments
    Staged(tmp_path, recipe).check()


@pytest.mark.slow
def test_a_quantized_source_is_dequantized(tmp_path):
    model = save(tmp_path / "hf", "LlamaForCausalLM", tokenizer())
    model.bfloat16().save_pretrained(tmp_path / "hf")
    quantized = staged(tmp_path, {"format": "native", "quantize": "fp8", "check": {"run": False}})
    recipe, _ = init(tmp_path, quantized.path.relative_to(tmp_path).as_posix())
    assert recipe["source"]["fold"] == ["scales"]
    assert list(recipe["artifacts"]) == ["half", "onnx"]
    recipe["artifacts"]["half"]["check"] = {"samples": 2, "steps": 1}
    built = Staged(tmp_path, recipe)
    assert not built.warnings()
    assert {each.dtype for each in load_file(built.path / "model.safetensors").values()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("name", "config", "remedy"),
    [("LayoutLMModel", TEXT, "Write `inputs`"), ("Gemma4ForCausalLM", SHARED_CACHE, "cache: false")],
)
def test_a_graph_that_would_lack_an_input_is_refused(tmp_path, name, config, remedy):
    save(tmp_path / "hf", name, **config)
    with pytest.raises(WeightsmithError, match=remedy):
        staged(tmp_path, {"format": "onnx"})


def test_the_reason_names_what_else_the_image_processor_gives(tmp_path):
    towers = {"text_config": TEXT, "vision_config": families.SIZES}
    save(tmp_path / "hf", "Siglip2Model", tokenizer(), transformers.Siglip2ImageProcessorPil(), **towers)
    _, comments = init(tmp_path)
    assert "spatial_shapes" in comments and "TypeError" not in comments


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("SwitchTransformersForConditionalGeneration", SWITCH),
        ("MoonshineForConditionalGeneration", MOONSHINE),
    ],
)
def test_a_decoder_may_read_more_of_the_encoders_outputs_than_its_states(tmp_path, name, config):
    model = save(tmp_path / "hf", name, **config)
    tokens = torch.tensor([[1, 5, 6]])
    given = tokens if model.main_input_name == "input_ids" else torch.randn(1, 4000)
    states = generation.encode(model, **{model.main_input_name: given})["last_hidden_state"]
    found = generation.decode_with_encoder(model, tokens, states)["logits"]
    torch.testing.assert_close(found, model(given, decoder_input_ids=tokens).logits)


def test_a_model_of_no_known_task_is_still_run(tmp_path):
    save(tmp_path / "hf", "BertForPreTraining", tokenizer())
    built = staged(tmp_path, {"format": "native", "check": {"samples": 2}})
    assert not built.warnings()
    edit_json(built.path / "config.json", hidden_act="tanh")
    with pytest.raises(CheckError, match=r"prediction_logits|seq_relationship_logits"):
        built.check(alone=True)


def test_tokenizer_json_serves_where_the_tokenizers_class_needs_another_library(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise ImportError("it requires the SentencePiece library")

    families.siglip(tmp_path / "hf")
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", refuse)
    assert list(init(tmp_path)[0]["artifacts"]) == ["half", "onnx"]
    (tmp_path / "hf/tokenizer.json").unlink()
    recipe, comments = init(tmp_path)
    assert list(recipe["artifacts"]) == ["weights"] and "SentencePiece" in comments
