"""A warning about the source goes away when the recipe has dealt with it."""

import pytest
import safetensors.torch
import torch
from torch.optim.swa_utils import AveragedModel

from tests.staging import Staged


def averaged():
    return AveragedModel(torch.nn.Linear(4, 2))


def test_the_names_of_an_averaged_model_are_fine_for_a_model_that_loads_them(tmp_path):
    torch.save(averaged().state_dict(), tmp_path / "swa.pt")
    recipe = {"source": {"path": "swa.pt"}, "artifacts": {"it": {"format": "torch"}}}
    assert list(Staged(tmp_path, recipe).warnings()) == ["averaged-model"]
    model = {"model": {"_target_": f"{__name__}.averaged"}, "inputs": {"x": {"shape": [2, 4]}}}
    assert Staged(tmp_path, recipe | model).warnings() == {}


def llama(folder):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=32, tie_word_embeddings=True, **sizes)
    )
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(("format_", "codes"), [("native", []), ("torch", ["metadata-left-out"])])
def test_header_metadata_is_not_missed_by_the_loader_that_checks_the_file(tmp_path, format_, codes):
    llama(tmp_path / "base")
    file = tmp_path / "base/model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(tensors, file, {"format": "pt", "author": "someone"})
    recipe = {"source": {"path": "base"}, "kind": "transformers", "artifacts": {"it": {"format": format_}}}
    assert list(Staged(tmp_path, recipe).warnings()) == codes
