"""The texts that a GGUF file is checked on, and the ids that the source's tokenizer gives them."""

import json
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

from tokenizers import Tokenizer
from tokenizers.models import BPE

from weightsmith.checks.plan import Split
from weightsmith.checks.samples import FEW_SAMPLES
from weightsmith.formats.gguf.tokenizer import SourceTokenizer, templates_by_name
from weightsmith.formats.materials import Materials
from weightsmith.models.kinds.samples import read_texts
from weightsmith.models.kinds.transformers.sentences import SENTENCES

# Each line has something on which two pre-tokenizers disagree.
AWKWARD_TEXT = (
    "Hello, world! It's 2024; I'LL pay $1234567.89 (or 3.5%) for 1000000 of them, and they'd've DON'T.\n"
    "Two  spaces,   three, a\ttab, and spaces before a number:  42    7 and at the end   \n\n\n"
    "def parseHTTPResponse(self, max_len=100):\n    if x1 >= 0x1F:\n\t\treturn {'a': [10, 200]}\n\n"
    'Windows line.\r\n\r\n"Quoted"... -- wait?!\n/usr/local/bin https://example.org/a_b?c=12&d=e\n'
    "Café naïve Größe İstanbul ½ ² x\u00a0y ‘curly’ — dash\n"
    "Привет, мир! Γειά σου. مرحبا ١٢٣ 你好，世界。こんにちは 안녕하세요\n"
    "🙂👍🏽 👩\u200d🔬 end"
)
# llama.cpp only approximates the tokenizers in _APPROXIMATED: unlike them, it splits before a combining mark.
_APPROXIMATED = ("tekken", "gpt-4o")
COMBINING_MARKS_TEXT = " नमस्ते दुनिया สวัสดี"
# How many of the added tokens go into the awkward text.
_MOST_ADDED = 300
_CHAT = [
    {"role": "user", "content": "Which river is the longest?"},
    {"role": "assistant", "content": "The Nile, by most measures."},
    {"role": "user", "content": "And in Europe?"},
]


class SourceEncoder:
    """The tokenizers library on tokenizer.json, which is what the model was trained with."""

    def __init__(self, source: SourceTokenizer, **changes: Any) -> None:
        """`changes` replace parts of tokenizer.json."""
        spec = source.spec | changes
        # llama.cpp finds added tokens in the text as it is written.
        added = [token | {"normalized": False} for token in spec["added_tokens"]]
        spec |= {"added_tokens": added, "truncation": None, "padding": None}
        self._tokenizer = Tokenizer.from_str(json.dumps(spec))
        self._source = source
        special_first = sorted(added, key=lambda token: not token["special"])
        self._added = [token["content"] for token in special_first[:_MOST_ADDED]]

    def awkward_text(self, pre_tokenizer: str) -> str:
        """A text that shows a wrong pre-tokenizer or a missing token."""
        text = AWKWARD_TEXT
        if pre_tokenizer not in _APPROXIMATED:
            text += COMBINING_MARKS_TEXT
        return text + "".join(f" {token}\n a{token}b" for token in self._added)

    def chat_text(self) -> str | None:
        """A short conversation in the model's chat template. None if there is no template that takes it."""
        import transformers

        template = templates_by_name(self._source).get("default")
        if not template:
            return None
        library: Any = transformers
        renderer = library.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(BPE()))
        names = {f"{role}_token": self._source.special_token(role) or "" for role in ("bos", "eos", "pad")}
        try:
            return str(
                renderer.apply_chat_template(
                    _CHAT, chat_template=template, tokenize=False, add_generation_prompt=True, **names
                )
            )
        except Exception:
            # A template is a program, and may ask for other roles or fields.
            return None

    def ids(self, text: str, parse_special: bool = False) -> list[int]:
        """The text's token ids. With `parse_special`, special tokens in the text are kept whole."""
        self._tokenizer.encode_special_tokens = not parse_special
        encoding = self._tokenizer.encode(text)
        ids = list(encoding.ids)
        # A token that the post-processor has added belongs to no sequence.
        sequences = encoding.sequence_ids
        if not sequences or sequences[0] is not None:
            ids = self._added_by_settings("bos") + ids
        if not sequences or sequences[-1] is not None:
            ids += self._added_by_settings("eos")
        return ids

    def tokens(self, ids: Sequence[int]) -> list[str | None]:
        """The text of each token."""
        return [self._tokenizer.id_to_token(id_) for id_ in ids]

    def prompts(self, texts: Sequence[str], length: int) -> Iterator[str]:
        """The texts, joined into prompts of up to `length` tokens. One that is longer is cut short."""
        prompt = ""
        for whole_text in texts:
            text = self._shortened(whole_text, length)
            if not prompt:
                prompt = text
            elif len(self.ids(f"{prompt}\n{text}")) <= length:
                prompt = f"{prompt}\n{text}"
            else:
                yield prompt
                prompt = text
        yield prompt

    def in_steps_of(self, text: str, step: int) -> str:
        """The text without its last few tokens, so that their number is a multiple of `step`."""
        # A very short one is repeated first.
        while len(self.ids(text)) < 2 * step:
            text = f"{text}\n{text}"
        ends = range(len(text), 0, -1)
        return next((text[:end] for end in ends if len(self.ids(text[:end])) % step == 0), text)

    def _shortened(self, text: str, length: int) -> str:
        """The start of the text, in at most `length` tokens."""
        while len(text) > 1:
            count = len(self.ids(text))
            if count <= length:
                break
            text = text[: max(len(text) * length // count - 1, 1)]
        return text

    def _added_by_settings(self, role: str) -> list[int]:
        """The id of the `bos` or `eos` token, if tokenizer_config.json adds it to each text."""
        token = self._source.special_token(role)
        if not (token and self._source.settings.get(f"add_{role}_token")):
            return []
        id_ = self._tokenizer.token_to_id(token)
        if id_ is None:
            return []
        return [id_]


def sample_texts(materials: Materials, split: Split | None) -> list[str]:
    """Evenly spaced texts from the recipe's `samples`, or else from the built-in sentences."""
    rows = read_texts(materials.job.spec.samples, materials.root)
    # llama.cpp doesn't normalize Unicode.
    texts = [unicodedata.normalize("NFC", " ".join(row)).strip() for row in rows]
    texts = [text for text in texts if text] or list(SENTENCES)
    if split is not None:
        # Each split takes every other text. A lone text serves both.
        texts = texts[split::2] or texts
    count = min(len(texts), materials.options.check.samples or FEW_SAMPLES)
    return [texts[index * len(texts) // count] for index in range(count)]
