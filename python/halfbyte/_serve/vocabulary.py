"""A model's tokens as bytes, for log-probabilities and for llguidance."""

import json
from collections.abc import Sequence

from llguidance import LLTokenizer, TokenizerWrapper

from halfbyte._errors import UnsupportedError
from halfbyte._text.tokenizer import Tokenizer
from halfbyte._text.world import WorldTokenizer
from halfbyte._text.world_chat import WorldText


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer | WorldText | None, size: int, end_tokens: list[int]) -> None:
        """It holds the GIL for about a second, so it is made before any stream runs."""
        self._tokenizer = tokenizer
        self._guidance: LLTokenizer | None = None
        self._problem = "it has no tokenizer or no end token"
        self.markers: dict[str, int] = {}  # The tokens that a grammar cannot spell as text.
        if tokenizer is None or not end_tokens:
            return
        if isinstance(tokenizer, WorldText):
            self._guidance = LLTokenizer(TokenizerWrapper(_World(tokenizer.backend, size, end_tokens[0])))
            return
        source = json.dumps({**json.loads(tokenizer.backend.to_str()), "padding": None, "truncation": None})
        try:
            size = max(size, tokenizer.backend.get_vocab_size())
            self._guidance = guidance = LLTokenizer(source, n_vocab=size, eos_token=end_tokens)
        except ValueError as error:
            self._problem = f"llguidance cannot read its tokenizer: {error}"
            return
        added = tokenizer.backend.get_added_tokens_decoder()
        self.markers = {token.content: id_ for id_, token in added.items() if guidance.is_special_token(id_)}

    def guidance(self, parameter: str) -> LLTokenizer:
        if self._guidance is None:
            raise UnsupportedError(f"{parameter}: this model cannot follow a grammar, as {self._problem}")
        return self._guidance

    def token_bytes(self, token: int) -> bytes:
        """Empty for a token that has no text."""
        if isinstance(self._tokenizer, WorldText):
            return self._tokenizer.backend.decode_bytes([token])
        if self._tokenizer is None or self._tokenizer.backend.id_to_token(token) is None:
            return b""
        if self._guidance is None:
            return str(self._tokenizer.backend.decode([token], skip_special_tokens=False)).encode()
        return self._guidance.decode_bytes([token])

    def token_name(self, token: int) -> str:
        """As OpenAI writes it."""
        spelled = self.token_bytes(token)
        try:
            return spelled.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)


class _World:
    """What llguidance's `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokenizer: WorldTokenizer, size: int, end_token: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = end_token
        self.special_token_ids = [end_token]
        self.tokens = [tokenizer.decode_bytes([token]) for token in range(size)]
        self.tokens[end_token] = b"<|endoftext|>"

    def __call__(self, text: bytes) -> Sequence[int]:
        return self._tokenizer.encode(text)
