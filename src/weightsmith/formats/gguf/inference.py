"""Running a GGUF file as its users do: in llama.cpp, or with transformers' reader."""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from weightsmith.errors import CheckError
from weightsmith.formats.gguf import llama_cpp
from weightsmith.formats.gguf.architecture import Architecture
from weightsmith.formats.gguf.files import open_gguf

# A float32 cache and plain attention on the CPU leave only the error that is in the file.
_EXACT = ("-ngl", 0, "--device", "none", "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--fit", "off")


def llama_cpp_ids(path: Path, text: str) -> list[int]:
    """The token ids that llama.cpp makes of a text."""
    with tempfile.TemporaryDirectory() as folder:
        prompt = Path(folder, "prompt")
        prompt.write_bytes(text.encode())
        printed = llama_cpp.run(
            llama_cpp.TOKENIZE, ["-m", path, "-f", prompt, "--ids", "--no-escape"], CheckError
        )
    return list(json.loads(printed.splitlines()[-1]))


def llama_cpp_logits(path: Path, text: str, room: int, threads: int) -> tuple[list[int], torch.Tensor]:
    """The ids that llama.cpp makes of a text of at most `room` tokens, and the logits after each."""
    with tempfile.TemporaryDirectory() as folder:
        prompt = Path(folder, "prompt")
        output = Path(folder, "results.gguf")
        prompt.write_bytes(text.encode())
        arguments = ["-m", path, "-bf", prompt, "-o", output, "-c", room, "-b", room, "-t", threads]
        llama_cpp.run(llama_cpp.RESULTS, [*arguments, "--no-escape", *_EXACT], CheckError)
        results = open_gguf(output).tensors
        ids = results["tokens"].array().tolist()
        return ids, torch.from_numpy(results["logits"].array().reshape(len(ids), -1))


def can_transformers_run(model: Architecture) -> bool:
    """GGUF stores Mixtral as Llama, for which transformers' reader knows no experts."""
    return model.model_type != "mixtral"


def transformers_model(path: Path, config: Any) -> torch.nn.Module:
    """The file as a float32 torch model.

    transformers' reader knows no rope scaling, so it is given the source's configuration.
    """
    library: Any = transformers
    if config.model_type == "gemma3":
        # The file has only the language model. The outer model decides about the head.
        is_tied = config.tie_word_embeddings
        config = copy.deepcopy(config.text_config)
        config.tie_word_embeddings = is_tied
        config.final_logit_softcapping = None
    if config.model_type == "mistral":
        # GGUF stores Mistral as Llama. The two compute the same for texts within the sliding window.
        shared = library.LlamaConfig().to_dict().keys() - {"model_type", "architectures"}
        settings = {key: value for key, value in config.to_dict().items() if key in shared}
        config = library.LlamaConfig(**settings)
    try:
        module, report = library.AutoModelForCausalLM.from_pretrained(
            path.parent,
            gguf_file=path.name,
            config=copy.deepcopy(config),
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
        )
    except MemoryError:
        raise
    except Exception as error:
        raise CheckError(f"transformers can't open it: {type(error).__name__}: {str(error)[:600]}") from error
    missing = sorted(report["missing_keys"])
    if missing:
        raise CheckError(f"transformers finds no {missing[0]} in it")
    opened: torch.nn.Module = module.eval()
    return opened
