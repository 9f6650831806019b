"""GGUF files in the real llama.cpp."""

import json
import os
import shutil
import subprocess

import gguf
import pytest
import torch

from tests.formats.gguf.models import BYTE_LEVEL, ROWS, SENTENCEPIECE, edit, save, staged
from tests.project import Project
from tests.release.cards import staged_blocks
from weightsmith.errors import CheckError
from weightsmith.formats.gguf import architecture, tensors, timing, tokenizer

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FEW = {"samples": 6}


@pytest.mark.parametrize(
    ("family", "style", "config", "rope"),
    [
        ("Llama", "smollm", {"tie_word_embeddings": True}, None),
        ("Llama", "llama-bpe", {}, LLAMA3),
        ("Llama", "prepend", {"attention_bias": True, "mlp_bias": True}, {"type": "linear", "factor": 2}),
        ("Llama", "gpt-2", {"max_position_embeddings": 64}, {"type": "dynamic", "factor": 2.0}),
        ("Llama", "smaug-bpe", {}, YARN | {"attention_factor": 1.5}),
        ("Mistral", "metaspace", {"sliding_window": 48}, None),
        ("Mistral", "tekken", {"head_dim": 16}, None),
        ("Qwen2", "qwen2", {}, YARN),
        ("Qwen2", "no-prefix", {}, YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}),
        ("Qwen3", "qwen2", {"head_dim": 16, "tie_word_embeddings": True}, YARN),
    ],
)
def test_llama_cpp_gives_the_sources_ids_and_logits(tmp_path, family, style, config, rope):
    assert style in BYTE_LEVEL + SENTENCEPIECE
    save(tmp_path, family, style, **config)
    edit(tmp_path, "config.json", ["rope_parameters"], rope_theta=500, rope_scaling=rope)
    results = staged(tmp_path, check=FEW).check()
    assert results["logits"]["runtime"] == "llama.cpp"
    assert results["outputs"]["error"] < 1e-4
    assert results["token_ids"]["equal"] > 100
    assert "warnings" not in results


def test_the_cards_command_runs_the_file(tmp_path):
    save(tmp_path)
    built = staged(tmp_path)
    (command,) = staged_blocks(built, "sh")
    done = subprocess.run(
        command,
        shell=True,
        cwd=built.folder.parent,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=120,
    )
    assert done.returncode == 0 and b"Hello" in done.stdout, done.stderr


@pytest.mark.parametrize("samples", [1, 2, 3, 40])
@pytest.mark.parametrize("added", [1, 2, 3])
def test_a_vocabulary_of_any_size_is_run(tmp_path, added, samples):
    save(tmp_path, vocab_size=ROWS + added)
    assert staged(tmp_path, check={"samples": samples}).check()["outputs"]["error"] < 1e-3


def test_a_file_without_the_permutation_fails(tmp_path, monkeypatch):
    save(tmp_path)
    monkeypatch.setattr(tensors, "interleaved", lambda tensor, head_size: tensor)
    with pytest.raises(CheckError, match=r"in llama\.cpp, its logits are over the tolerance"):
        staged(tmp_path, dtype="float16", check=FEW).check()


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("smollm", "gpt-2"),
        ("smollm", "default"),
        ("qwen2", "smaug-bpe"),
        ("tekken", "qwen2"),
        ("gpt-4o", "tekken"),
    ],
)
def test_a_file_with_the_wrong_pre_tokenizer_fails(tmp_path, monkeypatch, right, wrong):
    save(tmp_path, style=right)
    monkeypatch.setattr(tokenizer, "byte_level_name", lambda spec: wrong)
    with pytest.raises(CheckError, match="splits text differently"):
        staged(tmp_path).check()


def test_a_file_without_its_rope_scaling_fails(tmp_path, monkeypatch):
    save(tmp_path, "Qwen2", rope_parameters=YARN | {"rope_theta": 1e4})
    monkeypatch.setattr(architecture, "scaling_metadata", lambda *_: {})
    with pytest.raises(CheckError, match="over the tolerance"):
        staged(tmp_path, check=FEW).check()


@pytest.mark.parametrize("keys", [{"dtype": "bfloat16"}, {"quantize": "q5_1", "check": {"tolerance": 0.4}}])
def test_narrow_types_run(tmp_path, keys):
    save(tmp_path)
    results = staged(tmp_path, **keys).check()
    assert results["outputs"]["error"] > 1e-4
    assert results["logits"]["kl_divergence"] > 0


def test_k_types_keep_what_is_named_and_give_the_same_bytes(tmp_path):
    files = []
    for root in (tmp_path / "a", tmp_path / "b c"):
        save(root, hidden_size=256, intermediate_size=256, num_hidden_layers=1)
        keep = ["*.o_proj.*", "*embed_tokens*"]
        made = staged(root, quantize="q4_k_m", keep_dtype=keep, check={"tolerance": 0.9} | FEW)
        files.append(made.path.read_bytes())
    assert files[0] == files[1]
    assert os.listdir(made.folder) == ["out.gguf"]
    types = {each.name: each.tensor_type.name for each in gguf.GGUFReader(made.path).tensors}
    assert types["blk.0.attn_q.weight"] == "Q4_K"
    assert types["blk.0.attn_output.weight"] == types["token_embd.weight"] == "F32"
    assert made.check()["outputs"]["error"] > 0.01


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A built project, and an environment with its bin/ first. llama-bench splits a path at commas."""
    project = Project(tmp_path_factory.mktemp("built") / "a,b")
    save(project.root)
    artifact = {"format": "gguf", "quantize": "q6_k", "check": {"tolerance": 0.5} | FEW}
    recipe = {"source": {"path": "hf"}, "kind": "transformers", "dims": {"sequence_length": 12}}
    project.recipe("lm", recipe | {"artifacts": {"q": artifact}})
    script = f'#!/bin/sh\nexec "{shutil.which("llama-quantize")}" "$@"\n'
    project.write("bin/llama-quantize", script).chmod(0o755)
    env = {"PATH": f"{project / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    run = project.doit(env=env)
    assert run.outcomes == {"lm:q": "built"}
    assert "in llama.cpp" in run.output
    return project, env


def test_another_llama_quantize_rebuilds(built):
    project, env = built
    assert project.doit(env=env).outcomes == {}
    script = (project / "bin/llama-quantize").read_text()
    project.write("bin/llama-quantize", script + "# Another version.\n")
    output = project.weightsmith("status", env=env, ok=None).output
    project.write("bin/llama-quantize", script)
    assert "llama-quantize" in output


def test_bench_times_the_file_and_the_source_on_the_same_tokens(built):
    project, env = built
    script = f'#!/bin/sh\n"{shutil.which("llama-bench")}" "$@" | tee "{project / "last.json"}"\n'
    project.write("bin/llama-bench", script).chmod(0o755)
    output = project.weightsmith("bench", "--json", env=env).output
    [row], _ = json.JSONDecoder().raw_decode(output[output.index("[\n") :])
    [ran] = json.loads((project / "last.json").read_text())
    assert (ran["n_prompt"], ran["n_gen"], ran["n_threads"]) == (12, 8, 1)
    assert (row["task"], row["workload"], row["threads"]) == ("lm:q", "12 + 8 tokens", 1)
    assert 0 < row["median_ms"] <= row["p95_ms"] and row["peak_mb"] > 1
    assert row["speedup"] == pytest.approx(row["source_ms"] / row["median_ms"], rel=0.01)
    project.doit("report", env=env)
    assert "median, 1 thread, 12 + 8 tokens" in (project / "artifacts/report.html").read_text()


def test_the_source_generates_as_many_tokens_with_a_cache(tmp_path):
    model = save(tmp_path)
    heads, pasts = [], []
    model.lm_head.register_forward_hook(lambda _, inputs, output: heads.append(output.shape[:2]))
    model.model.register_forward_hook(
        lambda _, inputs, out: pasts.append(out.past_key_values.get_seq_length())
    )
    program = timing.LlamaBench("model.gguf", timing.Generation(5, 2), threads=1)
    program.same_work(model)()
    assert (heads, pasts) == ([(1, 1)] * 3, [5, 6, 7])


def test_without_llama_bench_the_remedy_is_given(tmp_path, monkeypatch):
    program = timing.LlamaBench("model.gguf", timing.Generation(5), threads=1)
    assert program.missing() is None
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "needs llama-bench. Install llama.cpp" in program.missing()


def test_tune_finds_a_type_within_the_check(project):
    save(project.root)
    artifact = {"format": "gguf", "dtype": "float16", "check": {"tolerance": 0.08} | FEW}
    project.recipe("lm", {"source": {"path": "hf"}, "kind": "transformers", "artifacts": {"q": artifact}})
    printed = project.weightsmith("tune", "lm:q", "--for", "size", "--json").output
    found, _ = json.JSONDecoder().raw_decode(printed[printed.index("{\n") :])
    assert any("quantize=q" in each for each in found["best"]["overrides"])
    assert found["best"]["checks"]["outputs"]["error"] <= 0.08
    assert not all(each["passes"] for each in found["candidates"])


@pytest.mark.network
def test_smollm2_gives_the_sources_greedy_tokens(tmp_path):
    import huggingface_hub
    import transformers

    from weightsmith.formats.gguf import llama_cpp

    patterns = ["*.json", "model.safetensors"]
    folder = huggingface_hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns)
    made = staged(tmp_path, {"source": {"path": folder}}, dtype="float16", check=FEW)
    assert made.check()["outputs"]["error"] < 2e-3
    prompt, words = (
        "The three longest rivers in Europe are",
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = words(prompt, return_tensors="pt").input_ids
    expected = model.generate(ids, do_sample=False, min_new_tokens=24, max_new_tokens=24)[0]
    options = ["-n", 24, "--temp", 0, "--ignore-eos", "-no-cnv", "-c", 256, "-t", 1]
    printed = llama_cpp.run("llama-completion", ["-m", made.path, "-p", prompt, *options])
    assert printed.decode().strip() == words.decode(expected).strip()
