"""The texts that a GGUF file is checked on, and the ids that the source's tokenizer gives them."""

import json
from collections.abc import Iterator, Sequence

from tokenizers import Tokenizer

from weightsmith.formats.gguf.tokenizer import SourceTokenizer

# Each line has something on which two pre-tokenizers disagree.
AWKWARD = (
    "Hello, world! It's 2024; I'LL pay $1234567.89 (or 3.5%) for 1000000 of them, and they'd've DON'T.\n"
    "Two  spaces,   three, a\ttab, and spaces before a number:  42    7 and at the end   \n\n\n"
    "def parseHTTPResponse(self, max_len=100):\n    if x1 >= 0x1F:\n\t\treturn {'a': [10, 200]}\n\n"
    'Windows line.\r\n\r\n"Quoted"... -- wait?!\n/usr/local/bin https://example.org/a_b?c=12&d=e\n'
    "Café naïve Größe İstanbul ½ ² x\u00a0y ‘curly’ — dash\n"
    "Привет, мир! Γειά σου. مرحبا ١٢٣ 你好，世界。こんにちは 안녕하세요\n"
    "🙂👍🏽 👩\u200d🔬 end"
)
# llama.cpp only approximates tekken's pattern, and splits before a combining mark where tekken doesn't.
WITH_MARKS = " नमस्ते दुनिया สวัสดี"
_MOST_ADDED = 300


class Encoder:
    """The tokenizers library on tokenizer.json, which is what the model was trained with."""

    def __init__(self, source: SourceTokenizer) -> None:
        # llama.cpp finds added tokens in the text as it is written.
        added = [token | {"normalized": False} for token in source.spec["added_tokens"]]
        spec = source.spec | {"added_tokens": added, "truncation": None, "padding": None}
        self._tokenizer = Tokenizer.from_str(json.dumps(spec))
        self._settings = source.settings
        self._added = "".join(token["content"] for token in added[:_MOST_ADDED])

    def awkward(self, pre_tokenizer: str) -> str:
        # Added tokens come last, since llama.cpp's SentencePiece puts a space before text that follows one.
        return AWKWARD + ("" if pre_tokenizer == "tekken" else WITH_MARKS) + self._added

    def ids(self, text: str, with_special: bool = False) -> list[int]:
        self._tokenizer.encode_special_tokens = not with_special
        found = self._tokenizer.encode(text)
        ids, is_added = list(found.ids), [each is None for each in found.sequence_ids] or [False]
        return [
            *([] if is_added[0] else self._asked("bos")),
            *ids,
            *([] if is_added[-1] else self._asked("eos")),
        ]

    def pieces(self, ids: Sequence[int]) -> list[str | None]:
        return [self._tokenizer.id_to_token(id_) for id_ in ids]

    def prompts(self, texts: Sequence[str], length: int) -> Iterator[str]:
        """The texts, joined into prompts of up to `length` tokens. One that is longer is cut short."""
        prompt = ""
        for text in texts:
            while len(text) > 1 and (count := len(self.ids(text))) > length:
                text = text[: max(len(text) * length // count - 1, 1)]
            if prompt and len(self.ids(f"{prompt}\n{text}")) > length:
                yield prompt
                prompt = ""
            prompt = f"{prompt}\n{text}" if prompt else text
        yield prompt

    def _asked(self, role: str) -> list[int]:
        """A token that tokenizer_config.json adds to each text."""
        token = self._settings.get(f"{role}_token")
        if not (token and self._settings.get(f"add_{role}_token")):
            return []
        id_ = self._tokenizer.token_to_id(token["content"] if isinstance(token, dict) else token)
        return [] if id_ is None else [id_]
