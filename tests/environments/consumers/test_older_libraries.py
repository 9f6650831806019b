"""Transformers 4, sentence-transformers 5 and transformers.js read what the newer libraries have saved."""

import json
import os
import shutil
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import transformers
from tokenizers import pre_tokenizers

from tests.environments.consumers.reading import TEXTS, read
from tests.kinds.embedders import encode, save_new, save_old
from tests.kinds.tiny import staged
from weightsmith.models.kinds.transformers.version4 import adapt_folder
from weightsmith.telemetry import turn_off_telemetry

HERE = Path(__file__).parent


def run(*command):
    turn_off_telemetry()
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def in_older_python(how, folders):
    return run(os.environ["TOOLCHAIN_PYTHON"], "-P", HERE / "reading.py", how, *folders)


def saved_by_version_5():
    """Things that version 4 refuses, or reads in another way."""

    def vocabulary(letters):
        words = ["<unk>", "<s>", "</s>", "<pad>", "<bos>", "<eos>", "<mask>", "<|endoftext|>", *letters]
        return {"vocab": {word: index for index, word in enumerate(words)}, "merges": []}

    pieces = vocabulary(["▁", *map(chr, range(33, 127))])
    bytes_ = vocabulary(sorted(pre_tokenizers.ByteLevel.alphabet()))
    chat = transformers.Qwen2Tokenizer(**bytes_, extra_special_tokens={"image_token": "<image>"})
    chat.add_special_tokens({"extra_special_tokens": ["<|im_end|>"]})
    chat.chat_template = "{{ messages[0].content }}"
    spaced = transformers.GPT2Tokenizer(**bytes_, add_prefix_space=True).backend_tokenizer
    return [
        chat,
        transformers.LlamaTokenizer(**pieces),
        transformers.LlamaTokenizer(**pieces, add_prefix_space=False, add_bos_token=True, pad_token="<pad>"),
        transformers.GemmaTokenizer(**pieces, add_bos_token=True, add_eos_token=True),
        transformers.PreTrainedTokenizerFast(tokenizer_object=spaced),
        transformers.LlavaProcessor(transformers.CLIPImageProcessor(crop_size=32), chat, patch_size=8),
        transformers.LlamaConfig(rope_parameters={"rope_type": "default", "rope_theta": 5e5}),
        transformers.DetrConfig(backbone_config=transformers.ResNetConfig()),
    ]


def test_side_files_mean_the_same_to_both_versions_of_transformers(tmp_path):
    saved, adapted = [], []
    for index, each in enumerate(saved_by_version_5()):
        saved.append(tmp_path / f"saved{index}")
        each.save_pretrained(saved[-1])
        adapted.append(shutil.copytree(saved[-1], tmp_path / f"adapted{index}"))
        adapt_folder(adapted[-1], partial(transformers.AutoTokenizer.from_pretrained, saved[-1]))
    expected = json.loads(read("side-files", saved))
    assert all(isinstance(answers, dict) for answers in expected), expected
    assert json.loads(read("side-files", adapted)) == expected
    older = in_older_python("side-files", adapted + saved)
    assert older[: len(saved)] == expected
    assert all(found != answers for found, answers in zip(older[len(saved) :], expected, strict=True))


def test_an_embedder_in_the_onnx_backend_and_in_transformers_js(tmp_path):
    roots = [tmp_path / "new", tmp_path / "old"]
    save_new(roots[0] / "hf", pooling=("cls", "mean"))
    save_old(roots[1] / "hf")
    folders = [staged(root, {"format": "onnx", "exporter": "torchscript"}).path for root in roots]
    for root, folder, by_backend in zip(roots, folders, in_older_python("embeddings", folders), strict=True):
        expected = encode(root / "hf", TEXTS)
        assert not isinstance(by_backend, str), by_backend
        np.testing.assert_allclose(by_backend, expected, atol=1e-5)
        # transformers.js cuts the end token off a text that is too long.
        short = ["The bridge", "Oslo"]
        in_node = run("node", HERE / "embedding.mjs", folder, json.dumps(short))
        np.testing.assert_allclose(in_node, encode(root / "hf", short), atol=1e-5)
        # The installed version reads the older spellings too.
        shutil.copy(root / "hf/model.safetensors", folder)
        np.testing.assert_allclose(encode(folder, TEXTS), expected, atol=1e-6)
