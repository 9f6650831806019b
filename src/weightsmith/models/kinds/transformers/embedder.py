"""What `kind: transformers` does for a folder of sentence-transformers. For any other, nothing.

The graph gives `sentence_embedding` wherever it can. Where it can't, it gives the token states alone, unless
the recipe asks for the embedding: then it is refused.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightsmith.errors import WeightsmithError
from weightsmith.models.kinds.transformers import files
from weightsmith.models.kinds.transformers.sentence_files import MODULES, SentenceFiles
from weightsmith.schema.model import SENTENCE_EMBEDDING, GraphSpec, only_sets_tolerances
from weightsmith.schema.source import Source
from weightsmith.storage.libraries import library_version
from weightsmith.tracking.tracker import tracker

if TYPE_CHECKING:
    from weightsmith.models.kinds.base import ModelKind
    from weightsmith.models.kinds.transformers.embeddings import SentenceBatches, SentenceHead
    from weightsmith.models.kinds.transformers.loading import PretrainedLoader

_TASK = "feature-extraction"
_TOKENS_ALONE = "For the token states alone, write `outputs: [last_hidden_state]`."


class Embedder:
    """One recipe's use of the modules that follow its transformer."""

    def __init__(self, kind: ModelKind[Any], loader: Callable[[], PretrainedLoader]) -> None:
        self._kind = kind
        self._loader = loader
        self._saved = SentenceFiles.read(kind.source.files)
        self._head: SentenceHead | None = None
        # What the graph lacks of the modules, if `validate_export` has found that.
        self.left_out: list[str] = []

    def default_task(self) -> str | None:
        """The task of an embedder, whose config.json may still name the class that it was pretrained as."""
        spec = self._kind.spec
        if self._saved is None or not self._saved.is_embedder or files.CONFIG not in self._saved.files:
            return None
        # The library's files may be those of the base, which has been trained for something else since.
        if self._kind.options.files or (isinstance(spec.source, Source) and spec.source.lora):
            return None
        config = files.read_config(self._saved.files[files.CONFIG])
        names = map(str, config.get("architectures") or ())
        if any(
            name.endswith(("ForMaskedLM", "ForCausalLM", "ForPreTraining", "LMHeadModel")) for name in names
        ):
            return _TASK
        return None

    def signature(
        self, signature: GraphSpec | dict[str, GraphSpec], module: Any
    ) -> GraphSpec | dict[str, GraphSpec]:
        """The transformer's signature, with the embedding if there is one."""
        if not (self._applies_to(module) and isinstance(signature, GraphSpec)) or self._obstacle():
            return signature
        from weightsmith.models.kinds.transformers.embeddings import with_embedding

        try:
            self._loaded_head(module)
        except WeightsmithError:
            # Weights are compared by their token states all the same, and `validate_export` refuses a graph.
            return signature
        return with_embedding(signature)

    def validate_export(self, module: Any) -> None:
        """Refuse a graph without the embedding if the recipe asks for that, or if a module is damaged."""
        if reason := self.missing_score():
            raise WeightsmithError(reason)
        if not self._applies_to(module):
            if self._saved and len(self._saved.modules) > 1 and not self._names_outputs():
                self.left_out = [f"The graph lacks the modules {self._saved.later_modules} of {MODULES}."]
            return
        obstacle = self._obstacle()
        if obstacle and self._is_asked_for():
            raise WeightsmithError(f"the graph can't give {SENTENCE_EMBEDDING}: {obstacle}. {_TOKENS_ALONE}")
        if obstacle:
            self.left_out = [f"The graph gives no {SENTENCE_EMBEDDING}: {obstacle}."]
            return
        try:
            self._loaded_head(module)
        except WeightsmithError as error:
            raise WeightsmithError(
                f"the graph can't give {SENTENCE_EMBEDDING}: {error}. {_TOKENS_ALONE}"
            ) from error

    def missing_score(self) -> str | None:
        """Why a cross-encoder's graph would give no score, unless the recipe asks for something else."""
        saved = self._saved
        if saved is None or saved.settings.get("model_type") != "CrossEncoder" or len(saved.modules) == 1:
            return None
        if self._kind.options.task or self._names_outputs():
            return None
        return (
            f"This cross-encoder's score comes from its modules {saved.later_modules}, which a graph would "
            "lack. For the transformer alone, name its task: `kind: {name: transformers, task: TASK}`."
        )

    def callee(self, module: Any, call: str) -> Callable[..., Any] | None:
        """The function that the signature's `call` stands for, or None if it is another."""
        from weightsmith.models.kinds.transformers.embeddings import EMBED

        if call != EMBED:
            return None
        return self._loaded_head(module).after(module)

    def batches(self, module: Any) -> SentenceBatches | None:
        """The texts as the library gives them to the model. None if the embedding is not wanted."""
        if self._saved is None or not self._saved.is_embedder or not self._applies_to(module):
            return None
        from weightsmith.models.kinds.samples import read_texts
        from weightsmith.models.kinds.transformers.embeddings import SentenceBatches

        texts = read_texts(self._kind.spec.samples, self._kind.source.root)
        return SentenceBatches(module, self._loader().tokenizer, texts, self._saved)

    def write_side_files(self, folder: Path) -> None:
        """Change the copies in a runtime's folder, so that all its consumers read them alike."""
        if self._saved is None:
            return
        for name, content in self._saved.for_every_version().items():
            if content != json.loads((folder / name).read_bytes()):
                (folder / name).write_bytes(files.config_bytes(content))
        file = folder / files.TOKENIZER_CONFIG
        if self._saved.max_length and file.is_file():
            # Other consumers know only the tokenizer's limit.
            limit = {"model_max_length": self._saved.max_length}
            file.write_bytes(files.config_bytes(files.read_config(file, files.TOKENIZER_CONFIG) | limit))

    def _applies_to(self, module: Any) -> bool:
        """Whether the model gives token states, and the recipe leaves room for the embedding."""
        spec = self._kind.spec
        if self._saved is None or spec.call or spec.graphs:
            return False
        if self._names_outputs() and SENTENCE_EMBEDDING not in spec.outputs:
            return False
        if getattr(module, "main_input_name", None) != "input_ids":
            return False
        try:
            return self._loader().task_of(module) == _TASK
        except WeightsmithError:
            return False

    def _names_outputs(self) -> bool:
        outputs = self._kind.spec.outputs
        return bool(outputs) and not only_sets_tolerances(outputs)

    def _is_asked_for(self) -> bool:
        spec = self._kind.spec
        return self._kind.options.task == "sentence-similarity" or SENTENCE_EMBEDDING in spec.outputs

    def _obstacle(self) -> str | None:
        assert self._saved is not None
        if obstacle := self._saved.obstacle():
            return obstacle
        # Installing or upgrading the library then makes the artifact stale.
        tracker.note_import("sentence_transformers")
        if library_version("sentence-transformers") is None:
            return "this Python lacks its modules. Run: pip install sentence-transformers"
        return None

    def _loaded_head(self, module: Any) -> SentenceHead:
        from weightsmith.models.kinds.transformers.embeddings import load_head

        if self._head is None:
            assert self._saved is not None
            self._head = load_head(self._saved, self._kind.folder, module)
        return self._head
