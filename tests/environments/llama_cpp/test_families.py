"""Gemma, Phi-3 and mixtures of experts in the real llama.cpp, with tokenizers like their own."""

import json

import gguf
import pytest
import torch

from tests.formats.gguf.models import (
    PHI3_TEMPLATE,
    ROWS,
    edit,
    longrope,
    save,
    save_gemma3_with_vision,
    save_state_dict,
    staged,
)
from weightsmith.errors import CheckError
from weightsmith.formats.gguf import architecture, llama_cpp, tensors, tokenizer
from weightsmith.formats.gguf.inference import llama_cpp_logits
from weightsmith.models.kinds.transformers.sentences import SENTENCES
from weightsmith.tensors.tensor import ArrayTensor
from weightsmith.tensors.weights import Weights

FEW = {"samples": 6}
STYLES = {"Gemma2": "gemma", "Gemma3": "gemma", "Phi3": "phi3", "Mixtral": "metaspace", "Qwen3Moe": "qwen2"}
LINEAR = {"rope_type": "linear", "factor": 8.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
SHORT = {"original_max_position_embeddings": 200}
PHI4_MINI = SHORT | {
    "partial_rotary_factor": 0.75,
    "rope_parameters": longrope(3),
    "tie_word_embeddings": True,
}


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("Gemma2", {"vocab_size": ROWS + 1}),
        ("Gemma2", {"query_pre_attn_scalar": 5, "rope_parameters": LINEAR}),
        ("Gemma2", {"layer_types": ["full_attention"] * 2}),
        # llama.cpp takes these two for the 27B models.
        ("Gemma2", {"num_hidden_layers": 46, "query_pre_attn_scalar": 8}),
        ("Gemma3", {"num_hidden_layers": 62, "query_pre_attn_scalar": 8}),
        (
            "Gemma3",
            {"query_pre_attn_scalar": 40, "final_logit_softcapping": 2.0, "tie_word_embeddings": False},
        ),
        ("Gemma3", {"layer_types": ["full_attention"] * 3, "rope_scaling": YARN}),
        ("Phi3", {"sliding_window": 48, "vocab_size": ROWS + 3}),
        ("Phi3", SHORT | {"rope_parameters": longrope(4)}),
        ("Mixtral", {"sliding_window": 48}),
        ("Qwen3Moe", {"rope_parameters": YARN, "vocab_size": ROWS + 2}),
    ],
)
def test_a_float32_file_gives_the_sources_ids_and_logits(tmp_path, family, config):
    save(tmp_path, family, STYLES[family], **config)
    results = staged(tmp_path, check=FEW).check()
    assert results["logits"]["runtime"] == "llama.cpp"
    # llama.cpp computes Gemma's GELU in float16.
    assert results["outputs"]["error"] < (3e-3 if "Gemma" in family else 1e-4)
    assert "warnings" not in results


@pytest.mark.parametrize("family", STYLES)
def test_narrow_types_pass(tmp_path, family):
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 256)
    model = save(tmp_path, family, STYLES[family], **sizes)
    # Wide layers need smaller weights, or the attention is so sharp that it magnifies all rounding.
    for parameter in model.parameters():
        parameter.data /= 4 if parameter.ndim > 1 else 1
    model.save_pretrained(tmp_path / "hf")
    errors = [staged(tmp_path, dtype="float16", check=FEW).check()["outputs"]["error"]]
    for type_, tolerance in (("q8_0", 0.25), ("q4_k_m", 0.6)):
        made = staged(tmp_path, quantize=type_, check={"tolerance": tolerance} | FEW)
        errors.append(made.check()["outputs"]["error"])
    assert errors == sorted(errors)
    types = {each.name: each.tensor_type.name for each in gguf.GGUFReader(made.path).tensors}
    assert types.get("blk.0.ffn_up.weight", types.get("blk.0.ffn_up_exps.weight")) == "Q4_K"
    assert types.get("blk.0.ffn_gate_inp.weight", "F32") == "F32"


def test_gemma3_in_the_older_spelling_of_its_config(tmp_path):
    save(tmp_path, "Gemma3", "gemma")
    older = {
        "rope_theta": 300,
        "rope_local_base_freq": 20,
        "rope_scaling": LINEAR,
        "sliding_window_pattern": 2,
    }
    edit(tmp_path, "config.json", ["rope_parameters", "layer_types", "_sliding_window_pattern"], **older)
    assert staged(tmp_path, check=FEW).check()["outputs"]["error"] < 3e-3


def test_the_text_model_of_a_gemma3_with_vision(tmp_path):
    model = save_gemma3_with_vision(tmp_path)
    made = staged(tmp_path, check=FEW)
    assert made.check()["outputs"]["error"] < 3e-3
    assert "without the vision model" in made.format.summary(made.details)
    published_layout = made.path.read_bytes()
    save_state_dict(tmp_path, model)
    assert staged(tmp_path).path.read_bytes() == published_layout


def test_phi4_mini_takes_its_long_factors_in_a_larger_context(tmp_path):
    model = save(tmp_path, "Phi3", "gpt-4o", **PHI4_MINI)
    made = staged(tmp_path, check=FEW)
    assert made.check()["outputs"]["error"] < 1e-4
    ids, logits = llama_cpp_logits(made.path, " ".join(SENTENCES)[:1000], 1024, 1)
    assert len(ids) > 256
    expected = model(torch.tensor([ids])).logits[0].detach()
    assert (logits - expected).norm() < 1e-4 * expected.norm()


def save_with_ties(root):
    model = save(root, "Mixtral", num_hidden_layers=4)
    # Three experts' scores nearly tie for every token, so that rounding often chooses between them.
    router = model.model.layers[-1].mlp.gate.weight.data
    router[1:3] = router[0] + 0.002 * torch.randn_like(router[1:3])
    model.save_pretrained(root / "hf")


def test_rerouted_tokens_fail_only_a_tolerance_that_the_recipe_sets(tmp_path):
    save_with_ties(tmp_path)
    outputs = staged(tmp_path, dtype="float16").check()["outputs"]
    assert 0.01 < outputs["error"] < outputs["tolerance"] < 0.3
    with pytest.raises(CheckError, match=r"over the tolerance 0\.01"):
        staged(tmp_path, dtype="float16", check={"tolerance": 0.01}).check()


def test_rerouting_does_not_excuse_an_error_that_every_token_has(tmp_path, monkeypatch):
    save_with_ties(tmp_path)

    def with_larger_head(source, *arguments, run=tensors._cast):
        head = source["lm_head.weight"].array() * 1.02
        return run(Weights(dict(source) | {"lm_head.weight": ArrayTensor(head)}), *arguments)

    monkeypatch.setattr(tensors, "_cast", with_larger_head)
    with pytest.raises(CheckError, match=r"over the tolerance 0\.01:"):
        staged(tmp_path, dtype="float16").check()


def save_with_idle_expert(root, scale=1.0):
    """No token goes to the last expert, since three of the others always have a higher score."""
    model = save(root, "Qwen3Moe", "qwen2")
    block = model.model.layers[1].mlp
    block.gate.weight.data[3:6] = -block.gate.weight.data[:3]
    block.gate.weight.data[-1] = 0
    block.experts.gate_up_proj.data[-1] *= scale
    model.save_pretrained(root / "hf")


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("matrix", ["gate", "up", "down"])
def test_a_wrong_expert_that_no_sample_uses_fails(tmp_path, monkeypatch, request, matrix, is_streamed):
    if is_streamed:
        request.getfixturevalue("streamed")
    save_with_idle_expert(tmp_path)

    def first_for_last(name, parts, *others, stack=tensors._expert_stack):
        is_wrong = name == f"blk.1.ffn_{matrix}_exps.weight"
        return stack(name, [*parts[:-1], parts[0]] if is_wrong else parts, *others)

    monkeypatch.setattr(tensors, "_expert_stack", first_for_last)
    with pytest.raises(CheckError, match=rf"expert 11 of its blk\.1\.ffn_{matrix}_exps"):
        staged(tmp_path, dtype="float16", check=FEW).check()


@pytest.mark.parametrize("scale", [1e-12, 1e6])
def test_an_idle_expert_may_be_flushed_or_clamped(tmp_path, scale):
    save_with_idle_expert(tmp_path, scale)
    outputs = staged(tmp_path, dtype="float16", on_overflow="clamp", check=FEW).check()["outputs"]
    assert outputs["error"] < outputs["tolerance"]


def reversed_experts(name, parts, matrices, experts, stack=tensors._expert_stack):
    return stack(name, parts[::-1], matrices, experts)


def two_experts_swapped(name, parts, matrices, experts, stack=tensors._expert_stack):
    if name == "blk.1.ffn_down_exps.weight":
        parts = [parts[1], parts[0], *parts[2:]]
    return stack(name, parts, matrices, experts)


def norms_unchanged(tensor, plus_one, convert=tensors._as_float32):
    return convert(tensor, False)


@pytest.mark.parametrize(
    ("family", "config", "module", "name", "wrong"),
    [
        ("Gemma2", {}, tensors, "_as_float32", norms_unchanged),
        ("Gemma2", {}, architecture, "_gemma_scale_keys", lambda *_: {}),
        ("Gemma2", {}, architecture, "_gemma_window_keys", lambda *_: {}),
        ("Gemma3", {}, architecture, "_window_period", lambda *_: 2),
        ("Phi3", PHI4_MINI, architecture, "scaling_tensors", lambda *_: {}),
        ("Mixtral", {}, tensors, "_expert_stack", reversed_experts),
        ("Qwen3Moe", {}, tensors, "_expert_stack", two_experts_swapped),
    ],
)
def test_a_wrong_conversion_fails(tmp_path, monkeypatch, family, config, module, name, wrong):
    save(tmp_path, family, STYLES[family], **config)
    monkeypatch.setattr(module, name, wrong)
    with pytest.raises(CheckError, match=r"in llama\.cpp, its logits are over the tolerance"):
        staged(tmp_path, dtype="float16").check()


# Added tokens.


def set_added_token(root, content, **settings):
    added = json.loads((root / "hf/tokenizer.json").read_bytes())["added_tokens"]
    changed = [token | settings if token["content"] == content else token for token in added]
    edit(root, "tokenizer.json", added_tokens=changed)


def test_phi3_without_its_name_fails(tmp_path, monkeypatch):
    save(tmp_path, "Phi3", "phi3")
    monkeypatch.setattr(tokenizer, "PHI3_NAME", "other")
    with pytest.raises(CheckError, match="splits text differently"):
        staged(tmp_path).check()


@pytest.mark.parametrize("setting", ["lstrip", "rstrip", "single_word", "normalized"])
def test_a_setting_that_llama_cpp_ignores_is_named(tmp_path, setting):
    save(tmp_path, style="prepend")
    set_added_token(tmp_path, "<think>", **{setting: True})
    assert f"{setting} setting of <think>" in staged(tmp_path, check=FEW).failures()["token-spaces"]


def test_a_chat_that_gets_other_ids_fails(tmp_path):
    save(tmp_path, style="gpt-4o")
    set_added_token(tmp_path, "<think>", rstrip=True)
    (tmp_path / "hf/chat_template.jinja").write_text(PHI3_TEMPLATE.replace("<|user|>", "<think>"))
    assert "splits a chat" in staged(tmp_path, check=FEW).failures()["other-tokens"]


def test_the_space_that_llama_cpp_adds_to_a_mixtral_chat_is_reported(tmp_path):
    save(tmp_path, "Mixtral", "metaspace")
    (tmp_path / "hf/chat_template.jinja").write_text(
        "{{ bos_token }} [INST] {{ messages[0].content }} [/INST]"
    )
    assert "a space after each special token" in staged(tmp_path, check=FEW).failures()["token-spaces"]


def test_gemmas_runs_of_spaces_are_printed_as_spaces(tmp_path):
    save(tmp_path, "Gemma3", "gemma")
    printed = llama_cpp.run(llama_cpp.TOKENIZE, ["-m", staged(tmp_path).path, "-p", "a   1"])
    assert "-> '   '" in printed.decode()
