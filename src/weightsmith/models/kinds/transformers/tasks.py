"""The tasks, under the Hub's names, and which of them an architecture is for."""

from dataclasses import dataclass
from typing import Any

import msgspec


class Obstacles(msgspec.Struct, frozen=True):
    """What `init` has to know of a model, so that it writes no artifact that will fail."""

    # Why the library can't make the model or its inputs, and why no graph can be exported. Or empty.
    to_loading: str = ""
    to_export: str = ""
    # The options of the kind that an export needs.
    options: dict[str, Any] = {}


@dataclass(frozen=True)
class Task:
    """What a model is for, and so which classes make it and what it returns."""

    # The library's Auto classes for it, each with the table of the architectures that it makes.
    classes: dict[str, str]
    # Keys of the model's result. Where its models differ in them, each gives those that it has.
    outputs: tuple[str, ...] = ("logits",)
    # The axis of the first output that has a score for each class, if any does.
    class_axis: int | None = -1
    # Whether its models may generate tokens step by step.
    generates: bool = False
    # Whether a recipe that names it asks for text alone, also of a model that can see or hear.
    is_text: bool = False


# Where an architecture serves several, the first counts.
TASKS = {
    "text2text-generation": Task(
        {"AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM"}, generates=True, is_text=True
    ),
    "automatic-speech-recognition": Task(
        {"AutoModelForSpeechSeq2Seq": "MODEL_FOR_SPEECH_SEQ_2_SEQ", "AutoModelForCTC": "MODEL_FOR_CTC"},
        generates=True,
    ),
    "text-generation": Task({"AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM"}, generates=True, is_text=True),
    "image-to-text": Task({"AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT"}, generates=True),
    "text-classification": Task(
        {"AutoModelForSequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION"}, is_text=True
    ),
    "token-classification": Task(
        {"AutoModelForTokenClassification": "MODEL_FOR_TOKEN_CLASSIFICATION"}, is_text=True
    ),
    "question-answering": Task(
        {"AutoModelForQuestionAnswering": "MODEL_FOR_QUESTION_ANSWERING"},
        ("start_logits", "end_logits"),
        is_text=True,
    ),
    "fill-mask": Task({"AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM"}, is_text=True),
    "image-classification": Task({"AutoModelForImageClassification": "MODEL_FOR_IMAGE_CLASSIFICATION"}),
    "object-detection": Task(
        {"AutoModelForObjectDetection": "MODEL_FOR_OBJECT_DETECTION"}, ("logits", "pred_boxes")
    ),
    "image-segmentation": Task(
        {
            "AutoModelForSemanticSegmentation": "MODEL_FOR_SEMANTIC_SEGMENTATION",
            "AutoModelForUniversalSegmentation": "MODEL_FOR_UNIVERSAL_SEGMENTATION",
            "AutoModelForInstanceSegmentation": "MODEL_FOR_INSTANCE_SEGMENTATION",
        },
        ("logits", "pred_boxes", "pred_masks", "class_queries_logits", "masks_queries_logits"),
    ),
    "depth-estimation": Task(
        {"AutoModelForDepthEstimation": "MODEL_FOR_DEPTH_ESTIMATION"}, ("predicted_depth",), class_axis=None
    ),
    # Its outputs are those of any model with two towers.
    "zero-shot-image-classification": Task(
        {"AutoModelForZeroShotImageClassification": "MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION"}, ()
    ),
    "audio-classification": Task({"AutoModelForAudioClassification": "MODEL_FOR_AUDIO_CLASSIFICATION"}),
    "feature-extraction": Task(
        {"AutoModel": "MODEL", "AutoModelForTextEncoding": "MODEL_FOR_TEXT_ENCODING"},
        ("last_hidden_state",),
        class_axis=None,
    ),
}

# By the `task_type` of a PEFT adapter.
ADAPTER_TASKS = {
    "CAUSAL_LM": "text-generation",
    "FEATURE_EXTRACTION": "feature-extraction",
    "QUESTION_ANS": "question-answering",
    "SEQ_2_SEQ_LM": "text2text-generation",
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
}

# Other usual names.
ALIASES = {
    "embeddings": "feature-extraction",
    "sentence-similarity": "feature-extraction",
    "image-feature-extraction": "feature-extraction",
    "sequence-classification": "text-classification",
    "zero-shot-classification": "text-classification",
    "masked-lm": "fill-mask",
    "causal-lm": "text-generation",
    "seq2seq": "text2text-generation",
    "translation": "text2text-generation",
    "summarization": "text2text-generation",
    "detection": "object-detection",
    "semantic-segmentation": "image-segmentation",
    "image-text-to-text": "image-to-text",
    "ctc": "automatic-speech-recognition",
}
