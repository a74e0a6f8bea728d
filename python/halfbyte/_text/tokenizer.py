"""A model folder's tokenizer, special tokens and chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from halfbyte._text.chat import ChatTemplate
from halfbyte._text.streaming import ReplyStart
from halfbyte.errors import ArgumentError, CheckpointError, UnsupportedError
from halfbyte.formats.files import optional_json, read_text

Messages = Sequence[Mapping[str, Any]]


class Tokenizer:
    """Encodes by `tokenizer.json`, with the special tokens that the files beside it name."""

    reply_stops: tuple[str, ...] = ()  # A reply ends with a special token.

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        path = folder / "tokenizer.json"
        text = read_text(path)
        try:
            self._tokenizer = parse_tokenizer(text)
        except Exception as error:  # The library raises no narrower class.
            raise CheckpointError(f"{path}: not a valid tokenizer: {' '.join(str(error).split())}") from None
        self._config = optional_json(folder / "tokenizer_config.json")
        self._add_bos = self._config.get("add_bos_token")
        if not isinstance(self._add_bos, bool | None):
            raise CheckpointError(
                f"{folder / 'tokenizer_config.json'}: add_bos_token: expected true or false, "
                f"found {self._add_bos!r:.60}"
            )
        self._special = {
            **_special_tokens(optional_json(folder / "special_tokens_map.json")),
            **_special_tokens(self._config),
        }
        self._template: ChatTemplate | None = None

    def special_id(self, role: str) -> int | None:
        """The id of "bos_token", "eos_token" or the like."""
        token: int | None = (
            self._tokenizer.token_to_id(self._special[role]) if role in self._special else None
        )
        return token

    def encode(self, text: str) -> list[int]:
        """Begins with one BOS token if the tokenizer uses one, even if the text spells it out."""
        bos = self.special_id("bos_token")
        wanted = self._add_bos
        ids = self._encode(text, add_special_tokens=False)
        if bos is not None and (ids[:1] == [bos] or wanted is False):
            return ids
        completed = self._encode(text, add_special_tokens=True)
        return [bos, *completed] if bos is not None and wanted and completed[:1] != [bos] else completed

    def encode_chat(self, messages: Messages, variables: Mapping[str, Any] | None) -> list[int]:
        """The conversation up to the start of the reply. Special tokens come from the template alone."""
        self._template = self._template or self._read_template()
        text = self._template.render(messages, {**self._special, **(variables or {})})
        return self._encode(text, add_special_tokens=False)

    def reply_start(self, variables: Mapping[str, Any] | None) -> ReplyStart | None:
        """A template ends where the reply begins."""
        return None

    def decode(self, ids: Sequence[int]) -> str:
        """Without the special tokens."""
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(f"prompt: character {error.start} is not valid Unicode") from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def _read_template(self) -> ChatTemplate:
        path = self._folder / "chat_template.jinja"
        if path.exists():
            return ChatTemplate(read_text(path), path)
        source = self._config.get("chat_template")
        if isinstance(source, list):
            named = [entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default"]
            source = named[0].get("template") if named else None
        if not isinstance(source, str):
            raise UnsupportedError(f"{self._folder}: this model has no chat template; give it a plain prompt")
        return ChatTemplate(source, self._folder / "tokenizer_config.json")


def parse_tokenizer(text: str) -> Any:
    """What encodes and decodes for a `tokenizer.json`, never padding or truncating."""
    tokenizer: Any = tokenizers.Tokenizer.from_str(_with_plain_special_tokens(text))
    if hasattr(tokenizer, "compile"):  # From release 1.0.
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _with_plain_special_tokens(text: str) -> str:
    """Early Llama and Mistral files look for them in the normalized text, where they match only after a
    space. A chat template's `</s>` would then be spelled out."""
    if not re.search(r'"normalized"\s*:\s*true', text):  # Large files take a while to parse.
        return text
    content = json.loads(text)
    for token in content.get("added_tokens", []):
        if token.get("special"):
            token["normalized"] = False
    return json.dumps(content)


def _special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    entries = {key: value for key, value in config.items() if key.endswith("_token")}
    texts = {
        key: value.get("content") if isinstance(value, dict) else value for key, value in entries.items()
    }
    return {key: text for key, text in texts.items() if isinstance(text, str)}
