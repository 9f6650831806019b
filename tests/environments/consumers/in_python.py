"""Opens folders as their consumers do, and saves what each model answers. It needs no Weightsmith.

python in_python.py JOBS.json

A job names the `library`, the `task`, the model's `folder`, a `picture`, and the `result` file to write.
It may name the `class` that transformers opens the folder with, say that a decoder has no `cache`, and ask
for the answers `without padding`.
"""

import json
import sys
import traceback

import numpy as np
import torch
import transformers
from PIL import Image

TEXTS = ["Ada moved from Lisbon to Oslo in the spring, and she liked", "The bridge is"]
NEW_TOKENS = 8
# After "AutoModel" or "ORTModel".
CLASSES = {
    "embeddings": "",
    "image embeddings": "",
    "text classification": "ForSequenceClassification",
    "token classification": "ForTokenClassification",
    "question answering": "ForQuestionAnswering",
    "masked language": "ForMaskedLM",
    "causal language": "ForCausalLM",
    "seq2seq": "ForSeq2SeqLM",
    "speech seq2seq": "ForSpeechSeq2Seq",
    "CTC": "ForCTC",
    "image classification": "ForImageClassification",
    "detection": "ForObjectDetection",
    "segmentation": "ForSemanticSegmentation",
    "audio classification": "ForAudioClassification",
    "two towers": "ForZeroShotImageClassification",
    "vision and language": "ForImageTextToText",
    "audio and language": "ForSeq2SeqLM",
}
GENERATING = ("causal language", "seq2seq", "speech seq2seq", "vision and language", "audio and language")
BY_TOKEN = ("embeddings", "token classification", "masked language")
OF_PICTURES = ("image embeddings", "image classification", "detection", "segmentation")
OUTPUTS = (
    "logits", "pred_boxes", "start_logits", "end_logits", "logits_per_image", "text_embeds", "image_embeds",
)  # fmt: skip
RATE = 16000


def sweep_of_sound():
    seconds = np.arange(2 * RATE) / RATE
    return np.sin(900 * seconds**2) * np.sin(9 * seconds)


def pixels_for(job):
    # From its module, since the package offers it only where torchvision is installed.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(job["folder"], use_fast=False)
    return {"pixel_values": processor(Image.open(job["picture"]), return_tensors="pt").pixel_values}


def prompt_for(job):
    """A text with a picture or a sound in it."""
    processor = transformers.AutoProcessor.from_pretrained(job["folder"])
    if job["task"] == "audio and language":
        mark, given = processor.audio_token, {"audio": [sweep_of_sound()], "sampling_rate": RATE}
    else:
        mark, given = getattr(processor, "image_token", ""), {"images": [Image.open(job["picture"])]}
    return processor(text=[f"{mark}{TEXTS[1]}"], **given, return_tensors="pt")


def inputs_for(job):
    """From the folder's own tokenizer or processor."""
    task, folder = job["task"], job["folder"]
    if task in OF_PICTURES:
        return pixels_for(job)
    if task in ("vision and language", "audio and language"):
        return prompt_for(job)
    if task in ("CTC", "speech seq2seq", "audio classification"):
        extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
        return extractor(sweep_of_sound(), sampling_rate=RATE, return_tensors="pt")
    side = "left" if task == "causal language" else "right"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    questions = [["Where to?", "What?"]] if task == "question answering" else []
    inputs = tokenizer(*questions, TEXTS, padding=True, return_tensors="pt")
    if task in GENERATING:
        inputs.pop("token_type_ids", None)
    if task == "two towers":
        return {**inputs, **pixels_for(job)}
    return inputs


def answers(model, job):
    inputs = inputs_for(job)
    if job["task"] in GENERATING:
        options = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": True, "output_logits": True}
        steps = model.generate(**inputs, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, **options)
        return {"logits": torch.stack(steps["logits"], 1), "tokens": steps["sequences"][:, -NEW_TOKENS:]}
    outputs = model(**inputs)
    names = [name for name in OUTPUTS if name in outputs] or ["last_hidden_state"]
    found = {name: np.asarray(outputs[name]) for name in names}
    if job.get("without padding") and job["task"] in BY_TOKEN:
        return {name: value[inputs["attention_mask"].numpy() == 1] for name, value in found.items()}
    return found


def with_transformers(job):
    name = job.get("class", f"AutoModel{CLASSES[job['task']]}")
    model = getattr(transformers, name).from_pretrained(job["folder"])
    if job.get("dtype", str(model.dtype)) != str(model.dtype):
        raise TypeError(f"it loads as {model.dtype}")
    # Most CPUs take minutes for a product in float16.
    return answers(model.float(), job)


def with_optimum(job):
    import optimum.onnxruntime

    others = {"embeddings": "ForFeatureExtraction", "image embeddings": "ForFeatureExtraction"}
    suffix = (CLASSES | others | {"detection": "ForCustomTasks"})[job["task"]]
    model_class = getattr(optimum.onnxruntime, f"ORTModel{suffix}")
    if job.get("cache", True):
        return answers(model_class.from_pretrained(job["folder"]), job)
    return answers(model_class.from_pretrained(job["folder"], use_cache=False), job)


def timm_model_and_pixels(job):
    import timm

    model = timm.create_model(f"local-dir:{job['folder']}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model, transform(Image.open(job["picture"]))[None]


def with_timm(job):
    model, pixels = timm_model_and_pixels(job)
    return {"logits": model(pixels)}


def with_onnxruntime(job):
    import onnxruntime

    if "file" in job:
        feed = {"pixel_values": timm_model_and_pixels(job)[1].numpy()}
        return {"logits": onnxruntime.InferenceSession(job["file"]).run(["logits"], feed)[0]}
    session = onnxruntime.InferenceSession(f"{job['folder']}/model.onnx")

    def model(**inputs):
        values = session.run(None, {each.name: inputs[each.name].numpy() for each in session.get_inputs()})
        return {each.name: value for each, value in zip(session.get_outputs(), values, strict=True)}

    return answers(model, job)


LIBRARIES = {
    "transformers": with_transformers,
    "Optimum": with_optimum,
    "timm": with_timm,
    "onnxruntime": with_onnxruntime,
}

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    with open(sys.argv[1]) as file:
        jobs = json.load(file)
    for job in jobs:
        try:
            found = {name: np.asarray(value) for name, value in LIBRARIES[job["library"]](job).items()}
        except Exception as error:
            traceback.print_exc()
            found = {"failure": np.array(f"{type(error).__name__}: {error}")}
        np.savez(job["result"], **found)
