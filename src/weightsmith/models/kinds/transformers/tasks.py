"""The tasks, under the Hub's names, and which of them an architecture is for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Task:
    """What a model is for, and so which classes make it and what it returns."""

    # The library's Auto classes for it, each with the table of the architectures that it makes.
    classes: dict[str, str]
    # Keys of the model's result.
    outputs: tuple[str, ...] = ("logits",)
    # The axis of the first output that has a score for each class, if any does.
    class_axis: int | None = -1
    # Whether its models may generate tokens step by step.
    generates: bool = False


# Where an architecture serves several, the first counts.
TASKS = {
    "text2text-generation": Task({"AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM"}, generates=True),
    "automatic-speech-recognition": Task(
        {"AutoModelForSpeechSeq2Seq": "MODEL_FOR_SPEECH_SEQ_2_SEQ", "AutoModelForCTC": "MODEL_FOR_CTC"},
        generates=True,
    ),
    "text-generation": Task({"AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM"}, generates=True),
    "image-to-text": Task({"AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT"}, generates=True),
    "text-classification": Task({"AutoModelForSequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION"}),
    "token-classification": Task({"AutoModelForTokenClassification": "MODEL_FOR_TOKEN_CLASSIFICATION"}),
    "question-answering": Task(
        {"AutoModelForQuestionAnswering": "MODEL_FOR_QUESTION_ANSWERING"}, ("start_logits", "end_logits")
    ),
    "fill-mask": Task({"AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM"}),
    "image-classification": Task({"AutoModelForImageClassification": "MODEL_FOR_IMAGE_CLASSIFICATION"}),
    "object-detection": Task(
        {"AutoModelForObjectDetection": "MODEL_FOR_OBJECT_DETECTION"}, ("logits", "pred_boxes")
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
    "ctc": "automatic-speech-recognition",
}
