"""Each private name of transformers that the kind uses. A failure names what a new release has moved."""

import pytest
import transformers
from transformers import conversion_mapping, core_model_loading, trainer_utils
from transformers.models.auto import modeling_auto

from tests.kinds.tiny import IDS, TEXT, save, staged, tokenizer
from weightsmith.errors import WeightsmithError
from weightsmith.models.kinds.transformers import internals
from weightsmith.models.kinds.transformers.tasks import TASKS


def mixture(folder):
    return save(folder, "MixtralForCausalLM", **TEXT, num_key_value_heads=1, num_local_experts=4)


def test_each_task_has_its_tables_of_architectures():
    for task in TASKS.values():
        assert all(internals.architecture_table(table) for table in task.classes.values())
    assert internals.architecture_table("MODEL_FOR_CTC")["wav2vec2"] == "Wav2Vec2ForCTC"


def test_only_a_mixture_has_experts_to_switch(tmp_path):
    assert not internals.has_switchable_experts(save(tmp_path / "plain", "LlamaForCausalLM"))
    model = mixture(tmp_path / "mixture")
    assert internals.has_switchable_experts(model)
    for implementation in ("batched_mm", "eager"):
        internals.set_experts_implementation(model, implementation)
        assert model.get_experts_implementation() == {"": implementation}


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (modeling_auto, "MODEL_FOR_CTC_MAPPING_NAMES"),
        (transformers.PreTrainedModel, "_can_set_experts_implementation"),
        (transformers.PreTrainedConfig, "_experts_implementation"),
        (conversion_mapping, "get_model_conversion_mapping"),
        (core_model_loading, "WeightConverter"),
        (core_model_loading, "rename_source_key"),
        (core_model_loading, "dot_natural_key"),
        (trainer_utils, "align_special_tokens"),
    ],
)
def test_a_missing_name_is_an_error(tmp_path, monkeypatch, owner, name):
    model = mixture(tmp_path)
    monkeypatch.delattr(owner, name)
    with pytest.raises(WeightsmithError, match=rf"can't work with transformers .*: it has no {name}\."):
        internals.architecture_table("MODEL_FOR_CTC")
        internals.has_switchable_experts(model)
        internals.set_experts_implementation(model, "eager")
        internals.ConversionRules(model)
        internals.align_special_tokens(model, tokenizer())


def test_a_recurrent_decoder_is_told_by_the_cache_that_it_leaves_empty(tmp_path):
    save(tmp_path / "hf", "RwkvForCausalLM", **IDS, hidden_size=16, num_hidden_layers=2, context_length=40)
    with pytest.raises(WeightsmithError, match="cache: false"):
        staged(tmp_path, {"format": "onnx"})
    assert not staged(tmp_path, {"format": "native"}).warnings()
