"""Unlike architectures go from `weightsmith init` through `doit` to their consumers' loaders.

The transformers kind knows none of them by name. The zoo's page has the table of what the consumers answer.
"""

import contextlib
from typing import NamedTuple

import pytest
import transformers
import yaml

from tests.environments.consumers.asking import ask, difference
from tests.kinds import families
from tests.kinds.tiny import BOTH_SIDES, IDS, SIZES, save
from tests.project import REPOSITORY
from weightsmith.cli.main import main

PAGE = REPOSITORY / "docs/kinds/zoo.md"
HEADER = "| Class | Task | half | ONNX |\n|---|---|---|---|\n"
# The largest relative error that counts as the same answer.
TOLERANCES = {"half": 1e-2, "onnx": 1e-3}

TEXT = IDS | SIZES | {"max_position_embeddings": 64}
GROUPED = TEXT | {"num_key_value_heads": 1, "head_dim": 8}
STAGES = {"depths": [1, 1], "hidden_sizes": [8, 16], "embedding_size": 8}


class Model(NamedTuple):
    task: str
    # The values of its configuration, or a function that saves it in a folder.
    made_by: object
    # What opens its ONNX folder: onnxruntime itself, where Optimum has no class for it.
    library: str = "Optimum"


MODELS = {
    "MPNetModel": Model("embeddings", TEXT),
    "T5EncoderModel": Model("embeddings", {}),
    "RobertaForSequenceClassification": Model("text classification", TEXT),
    "BartForSequenceClassification": Model("text classification", {"max_position_embeddings": 64}),
    "DebertaV2ForTokenClassification": Model(
        "token classification", TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
    ),
    "ModernBertForMaskedLM": Model("masked language", TEXT | {"num_hidden_layers": 2, "local_attention": 8}),
    "GPTNeoXForCausalLM": Model("causal language", TEXT),
    "OPTForCausalLM": Model("causal language", TEXT | {"ffn_dim": 24}),
    "BloomForCausalLM": Model("causal language", IDS | {"hidden_size": 16, "n_layer": 1, "n_head": 2}),
    "Qwen3ForCausalLM": Model("causal language", GROUPED),
    "Gemma3ForCausalLM": Model("causal language", GROUPED | {"sliding_window": 6}),
    "MixtralForCausalLM": Model("causal language", TEXT | {"num_key_value_heads": 2, "num_local_experts": 4}),
    **{
        name: Model("causal language", families.RECURRENT[name])
        for name in ("Lfm2ForCausalLM", "MambaForCausalLM", "Qwen3_5ForCausalLM", "RecurrentGemmaForCausalLM")
    },
    "MarianMTModel": Model("seq2seq", TEXT | BOTH_SIDES | {"decoder_vocab_size": IDS["vocab_size"]}),
    "ResNetForImageClassification": Model("image classification", STAGES),
    "SwinForImageClassification": Model(
        "image classification",
        {"image_size": 32, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4},
    ),
    "Dinov2Model": Model("image embeddings", families.VISION),
    "DetrForObjectDetection": Model(
        "detection",
        BOTH_SIDES
        | {"num_queries": 3, "backbone_config": transformers.ResNetConfig(**STAGES, out_features=["stage2"])},
        "onnxruntime",
    ),
    "SegformerForSemanticSegmentation": Model("segmentation", families.segformer),
    "HubertForSequenceClassification": Model(
        "audio classification", SIZES | {"conv_dim": [8], "conv_stride": [320], "conv_kernel": [320]}
    ),
    "CLIPModel": Model("two towers", families.clip),
    "SiglipModel": Model("two towers", families.siglip),
    "CLIPVisionModelWithProjection": Model("image embeddings", families.VISION, "onnxruntime"),
    "LlavaForConditionalGeneration": Model("vision and language", families.llava),
    "Gemma3ForConditionalGeneration": Model("vision and language", families.gemma3),
    "PaliGemmaForConditionalGeneration": Model("vision and language", families.paligemma),
    "Idefics3ForConditionalGeneration": Model("vision and language", families.idefics3),
    "BlipForConditionalGeneration": Model("vision and language", families.blip),
    "Qwen2AudioForConditionalGeneration": Model("audio and language", families.qwen2_audio),
}


def save_model(folder, name, model):
    if callable(model.made_by):
        model.made_by(folder)
        return
    if model.task == "audio classification":
        companion = transformers.Wav2Vec2FeatureExtractor()
    elif model.task == "detection":
        companion = transformers.DetrImageProcessorPil(size={"shortest_edge": 64, "longest_edge": 96})
    elif model.task.startswith("image"):
        companion = transformers.ViTImageProcessorPil(size=families.SQUARE)
    else:
        companion = families.marking_tokenizer()
    save(folder, name, companion, **model.made_by)


def jobs_for(project, name):
    """What to ask of the source, and of each artifact that `init` has written."""
    model = MODELS[name]
    recipe = yaml.safe_load((project / f"recipes/{name}.yaml").read_text())
    built = project / "artifacts" / name
    jobs = {
        "source": {"library": "transformers", "folder": project / "models" / name, "class": name},
        "half": {
            "library": "transformers",
            "folder": built / "half",
            "class": name,
            "dtype": "torch.float16",
        },
    }
    if "onnx" in recipe["artifacts"]:
        has_cache = recipe["kind"] == "transformers"
        jobs["onnx"] = {"library": model.library, "folder": built / "onnx", "cache": has_cache}
    return {artifact: job | {"task": model.task, "without padding": True} for artifact, job in jobs.items()}


def verdict(job, found, expected, tolerance):
    if "failure" in found or "failure" in expected:
        return f"**failed**: {found.get('failure', expected.get('failure'))}"
    error, has_same_tokens = difference(found, expected)
    # Rounded weights may tip a near tie between two tokens, as a random model has many.
    is_same = error <= tolerance and (has_same_tokens or "dtype" in job)
    if found.keys() != expected.keys() or not is_same:
        return f"**differs**: {error:.0e} in {', '.join(found)}"
    words = "same" if job["library"] == "transformers" else f"same in {job['library']}"
    return words if job.get("cache", True) else f"{words}, without a cache"


def build(project, names):
    with contextlib.chdir(project.root):
        for name in names:
            save_model(project / "models" / name, name, MODELS[name])
            assert main(["init", f"models/{name}"]) == 0
    run = project.doit("--continue")
    assert "warning" not in run.output, run.output


def table_rows(project, names):
    """Each consumer's process is started once, for all the models."""
    jobs = {name: jobs_for(project, name) for name in names}
    answers = iter(ask([job for of_model in jobs.values() for job in of_model.values()]))
    rows = []
    for name, of_model in jobs.items():
        found = {artifact: next(answers) for artifact in of_model}
        cells = [f"`{name}`", MODELS[name].task]
        for artifact, tolerance in TOLERANCES.items():
            if artifact in found:
                cells.append(verdict(of_model[artifact], found[artifact], found["source"], tolerance))
            else:
                cells.append("left out")
        rows.append(f"| {' | '.join(cells)} |")
    return rows


def published_rows():
    return PAGE.read_text().partition(HEADER)[2].partition("\n\n")[0].splitlines()


# In two parts, which can run side by side.
@pytest.mark.parametrize("part", [0, 1])
def test_the_zoos_table_is_what_the_consumers_answer(project, part):
    names = list(MODELS)[part::2]
    build(project, names)
    rows = table_rows(project, names)
    assert rows == published_rows()[part::2], "\n".join(rows)


def test_no_consumer_fails_or_differs():
    assert len(published_rows()) == len(MODELS) >= 30
    assert not any("**" in row for row in published_rows())
