"""Opens folders as their consumers do, and saves what each model answers. It needs no Weightsmith.

python in_python.py JOBS.json

A job names the `library`, the `task`, the model's `folder`, a `picture`, and the `result` file to write.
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
}
GENERATING = ("causal language", "seq2seq", "speech seq2seq")
OUTPUTS = ("logits", "pred_boxes", "start_logits", "end_logits")


def inputs_for(job):
    """From the folder's own tokenizer or processor."""
    task, folder = job["task"], job["folder"]
    if task in ("image embeddings", "image classification", "detection"):
        processor = transformers.AutoImageProcessor.from_pretrained(folder, use_fast=False)
        return {"pixel_values": processor(Image.open(job["picture"]), return_tensors="pt").pixel_values}
    if task in ("CTC", "speech seq2seq"):
        seconds = np.arange(32000) / 16000
        sound = np.sin(900 * seconds**2) * np.sin(9 * seconds)
        extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
        return extractor(sound, sampling_rate=16000, return_tensors="pt")
    side = "left" if task == "causal language" else "right"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    questions = [["Where to?", "What?"]] if task == "question answering" else []
    inputs = tokenizer(*questions, TEXTS, padding=True, return_tensors="pt")
    if task in GENERATING:
        inputs.pop("token_type_ids", None)
    return inputs


def answers(model, job):
    inputs = inputs_for(job)
    if job["task"] in GENERATING:
        options = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": True, "output_logits": True}
        steps = model.generate(**inputs, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, **options)
        return {"logits": torch.stack(steps["logits"], 1), "tokens": steps["sequences"][:, -NEW_TOKENS:]}
    outputs = model(**inputs)
    names = [name for name in OUTPUTS if name in outputs] or ["last_hidden_state"]
    return {name: outputs[name] for name in names}


def with_transformers(job):
    model = getattr(transformers, f"AutoModel{CLASSES[job['task']]}").from_pretrained(job["folder"])
    if job.get("dtype", str(model.dtype)) != str(model.dtype):
        raise TypeError(f"it loads as {model.dtype}")
    # Most CPUs take minutes for a product in float16.
    return answers(model.float(), job)


def with_optimum(job):
    import optimum.onnxruntime

    others = {"embeddings": "ForFeatureExtraction", "image embeddings": "ForFeatureExtraction"}
    suffix = (CLASSES | others | {"detection": "ForCustomTasks"})[job["task"]]
    return answers(getattr(optimum.onnxruntime, f"ORTModel{suffix}").from_pretrained(job["folder"]), job)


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

    feed = {"pixel_values": timm_model_and_pixels(job)[1].numpy()}
    return {"logits": onnxruntime.InferenceSession(job["file"]).run(["logits"], feed)[0]}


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
