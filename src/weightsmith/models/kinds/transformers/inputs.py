"""Choosing the batches for what a model takes: texts, pictures, sounds, or several of them."""

import inspect
from pathlib import Path
from typing import Any

from weightsmith.models.kinds.base import NoSignatureError
from weightsmith.models.kinds.samples import Medium as SamplesKey
from weightsmith.models.kinds.samples import read_texts, sample_files
from weightsmith.models.kinds.transformers.loading import PretrainedLoader
from weightsmith.models.kinds.transformers.media import image_batches, sound_batches
from weightsmith.models.kinds.transformers.multimodal import (
    MediaPrompts,
    Medium,
    PromptSamples,
    media_beside_text,
)
from weightsmith.models.kinds.transformers.preprocessing import EncodedBatches, TextBatches
from weightsmith.models.kinds.transformers.tasks import TASKS
from weightsmith.models.kinds.transformers.towers import PairedBatches, has_two_towers
from weightsmith.schema.kind import SampleFiles
from weightsmith.schema.model import ModelSpec


class ModelInputs:
    """What a recipe says about its model's inputs, and the batches that follow from that."""

    def __init__(self, loader: PretrainedLoader, spec: ModelSpec, root: Path, task: str | None) -> None:
        """`task` is the one that the recipe names."""
        self.loader = loader
        self._samples = spec.samples
        self._root = root
        # They are kept, since finding out how to make them takes a few passes through the model.
        self._prompts: dict[str, MediaPrompts] = {}
        self.has_samples = spec.samples is not None
        # Whether the recipe has its own inputs, and whether it wants no pictures or sounds.
        self.are_written = bool(spec.inputs or spec.graphs)
        self._written = tuple(spec.inputs)
        self.are_text_alone = task is not None and TASKS[task].is_text

    def names_input_for(self, medium: Medium) -> bool:
        """Whether one of the recipe's own inputs takes this medium."""
        return any(name.endswith(medium.parameters) for name in self._written)

    def encoded(self, model: Any) -> EncodedBatches:
        """The batches for the model's main input, or for both its towers."""
        media = media_beside_text(model)
        if not (media and has_two_towers(model)):
            return self._batches(model, getattr(model, "main_input_name", None))
        texts = self._texts(model)
        # The consumer passes what the tokenizer gives, and SigLIP's gives no mask.
        given = getattr(self.loader.tokenizer, "model_input_names", texts.names)
        texts.names = [name for name in texts.names if name in given]
        parameters = inspect.signature(model.forward).parameters
        name = next((name for name in media[0].parameters if name in parameters), None)
        has_own_texts = self._samples_for(model, "text") is not None
        return PairedBatches(texts, self._batches(model, name), media[0].word, has_own_texts)

    def prompts(self, model: Any, medium: Medium) -> MediaPrompts:
        """The batches in which a text comes together with this medium."""
        if medium.name not in self._prompts:
            files = sample_files(self._samples_for(model, medium.key), medium.key, self._root)
            has_own_texts = self._samples_for(model, "text") is not None
            samples = PromptSamples(self.loader, self._texts(model), has_own_texts, files, self._root)
            self._prompts[medium.name] = MediaPrompts(model, medium, samples)
        return self._prompts[medium.name]

    def _batches(self, model: Any, name: str | None) -> EncodedBatches:
        root = self._root
        if name == "input_ids":
            return self._texts(model)
        if name == "pixel_values":
            pictures = sample_files(self._samples_for(model, "images"), "images", root)
            return image_batches(model, self.loader, pictures, root)
        if name in ("input_values", "input_features"):
            sounds = sample_files(self._samples_for(model, "audio"), "audio", root)
            return sound_batches(name, model.config, self.loader.feature_extractor, sounds, root)
        raise NoSignatureError(
            f"{type(model).__name__} takes {name}, which is no text, image or sound. "
            "Write `inputs` and `outputs` in the recipe."
        )

    def _texts(self, model: Any) -> TextBatches:
        texts = read_texts(self._samples_for(model, "text"), self._root)
        return TextBatches(model, self.loader.tokenizer, texts)

    def _samples_for(self, model: Any, key: SamplesKey) -> SampleFiles | None:
        """The recipe's samples, unless they are for another of the model's inputs."""
        samples = self._samples
        if samples is None or getattr(samples, key):
            return samples
        keys = [medium.key for medium in media_beside_text(model)]
        if keys and any(getattr(samples, each) for each in ("text", *keys)):
            return None
        # Reading them says what the model takes instead.
        return samples
