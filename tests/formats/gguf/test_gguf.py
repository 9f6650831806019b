"""Writing GGUF files, as the gguf package and transformers read them. llama.cpp has tests of its own."""

import hashlib
import json
import shutil

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from tests.formats.gguf.models import (
    BYTE_LEVEL,
    ROWS,
    TEMPLATE,
    edit,
    longrope,
    save,
    save_gemma3_with_vision,
    save_state_dict,
    staged,
)
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.formats.gguf import architecture, llama_cpp, tensors, tokenizer, writer

YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FEW = {"samples": 4}


@pytest.fixture(autouse=True)
def _without_llama_cpp(monkeypatch):
    monkeypatch.setattr(llama_cpp, "can_check", lambda: False)


def field(made, key):
    found = gguf.GGUFReader(made.path).get_field(key)
    return found and found.contents()


def stored(made):
    return {each.name: each for each in gguf.GGUFReader(made.path).tensors}


def confidence(model):
    ids = torch.arange(3, 23)[None]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": ids - 3}
    return float(model(**inputs).softmax(-1).amax(-1).mean())


@pytest.mark.parametrize(
    ("family", "style", "config"),
    [
        (
            "Llama",
            "llama-bpe",
            {"tie_word_embeddings": True, "rope_parameters": LLAMA3 | {"rope_theta": 500.0}},
        ),
        ("Mistral", "metaspace", {"head_dim": 16}),
        ("Qwen2", "qwen2", {}),
        ("Qwen3", "qwen2", {"head_dim": 16}),
        ("Gemma2", "gemma", {}),
        ("Gemma3", "gemma", {}),
        ("Phi3", "phi3", {"rope_parameters": longrope(4), "original_max_position_embeddings": 256}),
        ("Qwen3Moe", "qwen2", {}),
    ],
)
def test_without_llama_cpp_transformers_reads_it_and_the_build_says_so(tmp_path, family, style, config):
    save(tmp_path, family, style, **config)
    results = staged(tmp_path, check=FEW).check()
    assert results["logits"]["runtime"] == "transformers"
    assert results["outputs"]["error"] < 1e-6
    assert [each["code"] for each in results["warnings"]] == ["no-llama-cpp"]


def test_what_transformers_cannot_read_asks_for_llama_cpp(tmp_path):
    metric = {"metric": {"_target_": "tests.formats.gguf.test_gguf.confidence", "max_drop": 0.5}}
    save(tmp_path, "Mixtral")
    with pytest.raises(WeightsmithError, match="checking a mixtral file needs llama-tokenize"):
        staged(tmp_path).check()
    with pytest.raises(WeightsmithError, match=r"check\.metric .* can't make a mixtral model"):
        staged(tmp_path, check=metric).check()
    save_gemma3_with_vision(tmp_path)
    assert staged(tmp_path, check=FEW).check()["outputs"]["error"] < 1e-5
    with pytest.raises(WeightsmithError, match=r"check\.metric .* can't make a gemma3 model"):
        staged(tmp_path, check=metric).check()


@pytest.mark.parametrize("family", ["Mixtral", "Qwen3Moe"])
def test_both_layouts_of_experts_give_the_same_stacks(tmp_path, family):
    # An expert's matrix doesn't line up with the chunks in which tensors stream.
    model = save(tmp_path, family, num_hidden_layers=1, intermediate_size=1504, moe_intermediate_size=480)
    assert any(
        ".experts.3." in name for name in safetensors.torch.load_file(tmp_path / "hf/model.safetensors")
    )
    made = staged(tmp_path, quantize="q8_0")
    found = stored(made)
    gate, up = model.model.layers[0].mlp.experts.gate_up_proj.detach().chunk(2, dim=1)
    for name, expected in (("gate", gate), ("up", up)):
        wanted = gguf.quantize(expected.numpy(), gguf.GGMLQuantizationType.Q8_0)
        np.testing.assert_array_equal(found[f"blk.0.ffn_{name}_exps.weight"].data, wanted)
    assert found["blk.0.ffn_gate_inp.weight"].tensor_type.name == "F32"
    from_each = made.path.read_bytes()
    save_state_dict(tmp_path, model)
    assert staged(tmp_path, quantize="q8_0").path.read_bytes() == from_each


def test_a_stack_of_experts_is_kept_whole_and_must_be_complete(tmp_path):
    save(tmp_path, "Mixtral")
    found = stored(staged(tmp_path, dtype="float16", keep_dtype=["*.0.*.experts.2.w1.*"]))
    names = ("0.ffn_gate_exps", "0.ffn_up_exps", "1.ffn_gate_exps", "1.ffn_gate_inp")
    assert [found[f"blk.{name}.weight"].tensor_type.name for name in names] == ["F32", "F16", "F16", "F32"]
    with pytest.raises(WeightsmithError, match="has 4 experts in a layer"):
        staged(tmp_path, drop=["*.experts.2.w1.*"])


MOE = {"model_type": "qwen3_moe", "norm_topk_prob": True}
SLIDING, FULL = "sliding_attention", "full_attention"


def described(config):
    sizes = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), 64)
    return architecture.architecture_of(sizes | {"num_hidden_layers": 3, "num_attention_heads": 2} | config)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (MOE | {"norm_topk_prob": False}, "always normalizes"),
        (MOE | {"mlp_only_layers": [1]}, "layer 1 without experts"),
        (MOE | {"decoder_sparse_step": 2}, "layer 0.* 2 without experts"),
        (MOE | {"attention_bias": True}, "no bias for o_proj"),
        ({"model_type": "mixtral", "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "phi3", "head_dim": 16}, "head_dim"),
        ({"model_type": "phi3", "rope_scaling": longrope(3)}, "needs 16 of short_factor"),
        ({"model_type": "gemma2", "hidden_activation": "gelu"}, "with gelu_pytorch_tanh"),
        ({"model_type": "gemma2", "attn_logit_softcapping": None}, "always applies both"),
        ({"model_type": "gemma2", "layer_types": [FULL, SLIDING, FULL]}, "no such pattern"),
        ({"model_type": "gemma3_text"}, "every layer has a sliding window"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "is causal"),
        (
            {
                "model_type": "gemma3_text",
                "num_hidden_layers": 6,
                "rope_parameters": {SLIDING: {"type": "linear"}},
            },
            "the default rope",
        ),
    ],
)
def test_a_configuration_that_llama_cpp_would_run_differently_is_refused(config, cause):
    with pytest.raises(WeightsmithError, match=cause):
        described(config)


@pytest.mark.parametrize("family", ["gemma2", "gemma3", "gemma3_text", "mixtral", "phi3", "qwen3_moe"])
def test_a_missing_key_means_what_it_does_in_transformers(family):
    given = {"model_type": family, "norm_topk_prob": True}
    full = json.loads(transformers.AutoConfig.for_model(**given).to_json_string(use_diff=False))
    if family == "gemma3":
        given["text_config"] = {}
    elif not family.startswith("gemma"):
        sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
        given |= {key: full[key] for key in sizes}
    assert architecture.architecture_of(given) == architecture.architecture_of(full)


@pytest.mark.parametrize(
    ("config", "context"),
    [
        ({"model_type": "phi3", "sliding_window": 2047}, 2047),
        ({"model_type": "phi3", "max_position_embeddings": 131072, "rope_scaling": longrope(16)}, 4096),
        ({"model_type": "mixtral", "sliding_window": 100}, 100),
        (MOE | {"use_sliding_window": True}, 4096),
        (MOE, 32768),
        ({"model_type": "gemma2"}, 8192),
    ],
)
def test_the_context_ends_where_llama_cpp_would_differ(config, context):
    assert described(config).context == context


def save_with_a_token_too_many(root, special=True):
    words = transformers.AutoTokenizer.from_pretrained
    save(root, "Gemma3", "gemma")
    rows = len(words(root / "hf"))
    save(root, "Gemma3", "gemma", vocab_size=rows)
    extended = words(root / "hf")
    extended.add_tokens(["<extra>"], special_tokens=special)
    extended.save_pretrained(root / "hf")
    return rows


@pytest.mark.parametrize("settings", [{}, {"image_token": "<extra>"}, {"pad_token": "<extra>"}])
def test_a_special_token_that_no_text_gets_needs_no_embedding(tmp_path, settings):
    rows = save_with_a_token_too_many(tmp_path)
    edit(tmp_path, "tokenizer_config.json", **settings)
    made = staged(tmp_path, check=FEW)
    assert len(field(made, "tokenizer.ggml.tokens")) == rows
    assert made.check()["outputs"]["error"] < 3e-3


@pytest.mark.parametrize("use", ["word", "end", "chat"])
def test_any_other_token_needs_an_embedding(tmp_path, use):
    rows = save_with_a_token_too_many(tmp_path, special=use != "word")
    if use == "end":
        edit(tmp_path, "tokenizer_config.json", eos_token="<extra>")
    if use == "chat":
        (tmp_path / "hf/chat_template.jinja").write_text("<extra>{{ messages[0].content }}")
    with pytest.raises(WeightsmithError, match=f"only {rows} embeddings"):
        staged(tmp_path)


def test_a_file_without_the_permutation_fails(tmp_path, monkeypatch):
    save(tmp_path)
    monkeypatch.setattr(tensors, "interleaved", lambda tensor, head_size: tensor)
    with pytest.raises(CheckError, match="its logits are over the tolerance"):
        staged(tmp_path, dtype="float16", check=FEW).check()


def test_a_changed_file_fails(tmp_path):
    save(tmp_path)
    made = staged(tmp_path)
    data = made.path.read_bytes()
    made.path.write_bytes(data.replace(b"smollm", b"falcon"))
    with pytest.raises(CheckError, match=r"tokenizer\.ggml\.pre is not what the source says"):
        made.check()
    made.path.write_bytes(data[:-4] + bytes(4))
    with pytest.raises(CheckError, match=r"the values of token_embd\.weight"):
        made.check(alone=True)


def test_a_quantized_file_needs_a_check_and_reports_the_divergence(tmp_path):
    save(tmp_path, intermediate_size=48)
    with pytest.raises(CheckError, match=r"(?s)KL divergence 0\.\d+.*check: \{tolerance: 0\.\d+\}"):
        staged(tmp_path, quantize="q4_0").check()
    with pytest.raises(CheckError, match="top-1 agreement is under"):
        staged(tmp_path, quantize="q4_0", check={"top1": 0.999}).check()
    (tmp_path / "texts.txt").write_text("One sample.\n" + "A very long one. " * 400)
    recipe = {"samples": {"text": "texts.txt"}}
    made = staged(tmp_path, recipe, quantize="q4_0", keep_dtype=["*.0.*v_proj*"], check={"tolerance": 0.5})
    results = made.check()
    assert results["logits"]["kl_divergence"] > 1e-4
    assert results["outputs"]["samples"] == 2
    types = {name: each.tensor_type.name for name, each in stored(made).items()}
    names = ("blk.1.attn_v", "output", "blk.0.attn_v", "blk.0.ffn_down", "output_norm")
    assert [types[f"{name}.weight"] for name in names] == ["Q4_0", "Q8_0", "F32", "F32", "F32"]


@pytest.mark.parametrize("family", ["Llama", "Gemma3", "Qwen3Moe"])
def test_a_metric_scores_the_files_weights(tmp_path, family):
    save(tmp_path, family)
    metric = {"_target_": "tests.formats.gguf.test_gguf.confidence", "max_drop": 0.5}
    recipe = {"options": {"cache": False}}
    scores = staged(tmp_path, recipe, quantize="q4_0", check={"metric": metric} | FEW).check()["metric"]
    assert scores["source"] != scores["artifact"]


def test_matrices_keep_the_sources_type_and_vectors_are_float32(tmp_path):
    save(tmp_path, tie_word_embeddings=True).bfloat16().save_pretrained(tmp_path / "hf")
    for dtype, name in ((None, "BF16"), ("float16", "F16")):
        found = stored(made := staged(tmp_path, dtype=dtype))
        assert {(len(each.shape), each.tensor_type.name) for each in found.values()} == {
            (1, "F32"),
            (2, name),
        }
        assert "output.weight" not in found
        assert field(made, "general.file_type") == gguf.LlamaFileType[f"MOSTLY_{name}"]


def test_q8_0_has_the_gguf_packages_bytes():
    random = np.random.default_rng(0)
    blocks = random.standard_normal((4000, 32)) * 10.0 ** random.integers(-30, 5, (4000, 1))
    # With 127 in a block its scale is 1, so these are the halves and their nearest neighbours.
    halves = np.arange(-127, 127, dtype=np.float32) + 0.5
    near = np.concatenate([halves, np.nextafter(halves, 0), np.nextafter(halves, 2 * halves), [0, -0.0]])
    edges = np.pad(near[:, None], ((0, 0), (0, 31)), constant_values=127)
    numbers = np.vstack([blocks, edges, np.zeros((1, 32))]).astype(np.float32)
    expected = gguf.quantize(numbers, gguf.GGMLQuantizationType.Q8_0)
    assert writer.quantize_q8_0(numbers.reshape(-1)).tobytes() == expected.tobytes()


def test_an_adapter_is_merged(tmp_path):
    import peft

    settings = peft.LoraConfig(r=2, target_modules=["v_proj", "q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(save(tmp_path), settings)
    adapted.save_pretrained(tmp_path / "adapter")
    made = staged(tmp_path, {"source": {"path": "hf", "lora": "adapter"}}, check=FEW)
    expected = adapted.merge_and_unload().model.layers[1].self_attn.v_proj.weight.detach()
    np.testing.assert_allclose(stored(made)["blk.1.attn_v.weight"].data, expected, atol=1e-6)
    assert made.check()["outputs"]["error"] < 1e-5


def test_the_bytes_follow_from_the_model_alone(tmp_path):
    state = save(tmp_path, style="prepend").state_dict()
    for index, tensor in enumerate(state.values()):
        tensor.copy_((torch.arange(tensor.numel()) * (7 + index) % 101 - 50).reshape(tensor.shape) / 64)
    safetensors.torch.save_file(state, tmp_path / "hf/model.safetensors")
    spec = json.loads((tmp_path / "hf/tokenizer.json").read_bytes())
    spec["model"] |= {
        "vocab": {"<unk>": 0, "<s>": 1, "</s>": 2, "<0x0A>": 3, "a": 4, "aa": 5},
        "merges": ["a a"],
    }
    edit(tmp_path, "tokenizer.json", model=spec["model"])
    template = "{% for message in messages %}<s>{{ message.content }}</s>{% endfor %}"
    (tmp_path / "hf/chat_template.jinja").write_text(template)
    shutil.copytree(tmp_path / "hf", tmp_path / "b c/hf", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(dict(reversed(state.items())), tmp_path / "b c/hf/pytorch_model.bin")
    for root in (tmp_path, tmp_path / "b c"):
        files = (
            staged(root, **keys).path.read_bytes() for keys in ({"dtype": "float16"}, {"quantize": "q4_0"})
        )
        assert [hashlib.sha256(data).hexdigest()[:16] for data in files] == [
            "bb375a61e1725508",
            "e0b8dd61157dc092",
        ]


@pytest.mark.parametrize("rope", [{"type": "linear", "factor": 2}, YARN | {"type": "yarn"}, LLAMA3])
def test_old_and_new_spellings_of_rope_scaling_agree(rope):
    sizes = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), 64)
    config = sizes | {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 2}
    renamed = {
        key.replace("type", "rope_type") if key == "type" else key: value for key, value in rope.items()
    }
    old = architecture.architecture_of(config | {"rope_theta": 500, "rope_scaling": rope})
    assert old == architecture.architecture_of(config | {"rope_parameters": renamed | {"rope_theta": 500.0}})
    assert old != architecture.architecture_of(config | {"rope_theta": 500})
    assert old.metadata["llama.rope.freq_base"] == 500


def test_a_sliding_window_bounds_the_context(tmp_path):
    save(tmp_path, "Mistral", sliding_window=48)
    assert field(staged(tmp_path), "llama.context_length") == 48


@pytest.mark.parametrize("style", BYTE_LEVEL)
def test_a_pre_tokenizer_is_recognised(style):
    from tests.formats.gguf.models import tokenizer as made

    assert tokenizer.byte_level_name(json.loads(made(style).backend_tokenizer.to_str())) == style


def test_tokens_and_templates(tmp_path):
    save(tmp_path, style="llama-bpe")
    edit(tmp_path, "generation_config.json", eos_token_id=[2, 0])
    (tmp_path / "hf/additional_chat_templates").mkdir()
    (tmp_path / "hf/additional_chat_templates/tool_use.jinja").write_text("tools")
    fields = {key: each.contents() for key, each in gguf.GGUFReader(staged(tmp_path).path).fields.items()}
    types = dict(zip(fields["tokenizer.ggml.tokens"], fields["tokenizer.ggml.token_type"], strict=True))
    assert len(types) == ROWS
    kinds = [gguf.TokenType(types[each]).name for each in ("a", "<s>", "<think>", f"[PAD{ROWS - 1}]")]
    assert kinds == ["NORMAL", "CONTROL", "USER_DEFINED", "UNUSED"]
    assert [fields[f"tokenizer.ggml.{role}_token_id"] for role in ("bos", "eos", "eot")] == [1, 2, 0]
    assert fields["tokenizer.ggml.add_bos_token"] is True
    assert fields["tokenizer.chat_template"] == TEMPLATE
    assert fields["tokenizer.chat_template.tool_use"] == "tools"
    shutil.rmtree(tmp_path / "hf/additional_chat_templates")
    (tmp_path / "hf/chat_template.jinja").unlink()
    edit(tmp_path, "tokenizer_config.json", chat_template=[{"name": "default", "template": "older"}])
    assert field(staged(tmp_path), "tokenizer.chat_template") == "older"


def test_no_stop_token_is_left_out(tmp_path):
    save(tmp_path)
    tuned = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    tuned.add_tokens(["<|im_end|>"], special_tokens=True)
    tuned.save_pretrained(tmp_path / "hf")
    think, known = tuned.convert_tokens_to_ids(["<think>", "<|im_end|>"])
    edit(tmp_path, "generation_config.json", eos_token_id=[2, 0, think, known])
    made = staged(tmp_path)
    assert {field(made, f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom")} == {2, 0, think}
    edit(tmp_path, "generation_config.json", eos_token_id=[2, 0, think, 1])
    with pytest.raises(WeightsmithError, match=r"stops at .*<unk>.*<s>.*<think>.*eos_token_id"):
        staged(tmp_path)


def test_older_tokenizer_files_are_converted(tmp_path):
    save(tmp_path, "Qwen2", "qwen2")
    model = json.loads((tmp_path / "hf/tokenizer.json").read_bytes())["model"]
    (tmp_path / "hf/tokenizer.json").unlink()
    (tmp_path / "hf/vocab.json").write_text(json.dumps(model["vocab"]))
    lines = ["#version: 0.2", *map(" ".join, model["merges"])]
    (tmp_path / "hf/merges.txt").write_text("\n".join(lines), encoding="utf-8")
    edit(tmp_path, "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    assert field(staged(tmp_path), "tokenizer.ggml.pre") == "qwen2"


@pytest.mark.parametrize(
    ("style", "config", "keys", "cause"),
    [
        ("unknown", {}, {}, "doesn't know this pre-tokenizer"),
        ("gpt-2", {"model_type": "gemma"}, {}, "doesn't know the architecture 'gemma'"),
        ("gpt-2", {"hidden_act": "gelu"}, {}, "with silu"),
        ("gpt-2", {"hidden_size": None}, {}, r"config\.json.*hidden_size"),
        ("gpt-2", {"rope_scaling": {"type": "longrope"}}, {}, "rope scaling 'longrope'"),
        ("gpt-2", {"rope_scaling": YARN | {"type": "yarn", "beta_fast": 8}}, {}, "beta_fast 32"),
        ("gpt-2", {"vocab_size": 100}, {}, "only 100 embeddings"),
        ("gpt-2", {"num_hidden_layers": 1}, {}, r"no place for model\.layers\.1"),
        ("gpt-2", {}, {"drop": ["lm_head.*"]}, "have no lm_head"),
        ("gpt-2", {}, {"quantize": "q8_0", "dtype": "float16"}, "dtype can't be used here"),
        ("gpt-2", {}, {"quantize": "q4_k_m"}, "needs llama-quantize"),
    ],
)
def test_what_is_refused(tmp_path, monkeypatch, style, config, keys, cause):
    save(tmp_path, style=style)
    edit(tmp_path, "config.json", **config)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(WeightsmithError, match=cause):
        staged(tmp_path, **keys)


@pytest.mark.slow
def test_a_build_follows_the_template_and_llama_cpp(project):
    save(project.root)
    project.recipe("lm", "defaults: [{artifacts: [gguf]}, _self_]\nsource: {path: hf}\nkind: transformers")
    (project / "bin").mkdir()
    env = {"PATH": str(project / "bin")}
    run = project.doit(env=env)
    assert run.outcomes == {"lm:gguf": "built"}
    assert "no-llama-cpp" in run.output
    assert project.doit(env=env).outcomes == {}
    project.write("bin/llama-results", "#!/bin/sh\n").chmod(0o755)
    assert "llama-results" in project.weightsmith("status", env=env, ok=None).output
    project.write("hf/chat_template.jinja", "another")
    assert "chat_template.jinja" in project.weightsmith("status", env=env, ok=None).output
