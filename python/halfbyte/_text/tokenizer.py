"""A model folder's tokenizer and chat template, as Transformers reads them."""

import functools
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers.decoders import DecodeStream

from halfbyte._errors import CheckpointError, UnsupportedError
from halfbyte._formats.files import optional_json, read_bytes, read_json, read_text
from halfbyte._text import channels
from halfbyte._text.library import config_class, transformers
from halfbyte._text.messages import Messages
from halfbyte._text.pieces import encode_text
from halfbyte._text.streaming import Decoder, ReplyStart

if TYPE_CHECKING:
    from halfbyte._text.chat import ChatTemplate

_VOCABULARIES = ("tokenizer.json", "tokenizer.model*", "vocab.json", "tekken.json", "tiktoken.model")
_TEXT_FILES = (
    "config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
_REPLACEMENT = "\ufffd"
_LOOK_BACK = 16  # Tokens of a prompt that its continuation is decoded behind.


def has_vocabulary(folder: Path) -> bool:
    """Without one, Transformers would make up an empty tokenizer."""
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARIES)


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tokenizer = tokenizer = _load(folder)
        self.end_token: int | None = tokenizer.eos_token_id
        self.has_chat_template = tokenizer.chat_template is not None
        # A reply ends with a special token, but not every copy of gpt-oss lists the one that ends a call.
        self.reply_stops = (channels.CALL,) if channels.has_channels(self.template_source) else ()
        added = tokenizer.added_tokens_decoder
        self._special: dict[int, str] = {id_: token.content for id_, token in added.items() if token.special}
        self._framing = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
        # The first call also turns off a saved padding, which two threads could not do at once.
        self._adds_bos = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]

    @property
    def backend(self) -> Any:
        """The `tokenizers.Tokenizer`."""
        return self._tokenizer.backend_tokenizer

    @property
    def template_source(self) -> str:
        """The text of all its chat templates."""
        templates = self._tokenizer.chat_template or ""
        return " ".join(map(str, templates.values() if isinstance(templates, dict) else [templates]))

    @property
    def response_template(self) -> dict[str, Any] | None:
        """How Transformers takes a reply apart, if the checkpoint says."""
        return getattr(self._tokenizer, "response_template", None)

    def encode(self, text: str, context: int | None = None) -> list[int]:
        """Begins with one BOS token if the tokenizer uses one, even if the text spells it out."""
        ids = encode_text(self._tokenizer.encode, text, context)
        return ids[1:] if self._adds_bos and ids[1:2] == ids[:1] and text else ids

    def encode_chat(
        self, messages: Messages, variables: Mapping[str, Any] | None, context: int | None = None
    ) -> list[int]:
        """The conversation up to the start of the reply."""
        return self._template.encode(messages, variables or {}, context)

    def reply_start(self, variables: Mapping[str, Any] | None) -> ReplyStart | None:
        """A template ends where the reply begins."""
        return None

    def decode(self, ids: Sequence[int]) -> str:
        """Without the special tokens."""
        return str(self._tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=True))

    def decoder(self, prompt: Sequence[int] | None, stops: Sequence[str]) -> Decoder:
        """For the text that carries on `prompt`, which has no special tokens but those in the `stops`. With
        None, for a reply: that stands on its own, and keeps its markers."""
        hidden = {
            token
            for token, text in self._special.items()
            if (prompt is not None or token in self._framing) and not any(text in stop for stop in stops)
        }
        return _Characters(self._tokenizer.backend_tokenizer, prompt or [], hidden)

    @functools.cached_property
    def _template(self) -> "ChatTemplate":
        from halfbyte._text.chat import ChatTemplate  # It imports Transformers.

        if not self.has_chat_template:
            raise UnsupportedError(f"{self._folder}: this model has no chat template; give it a plain prompt")
        path = self._folder / "chat_template.jinja"
        return ChatTemplate(
            self._tokenizer,
            self.template_source,
            path if path.exists() else path.with_name("tokenizer_config.json"),
        )


class _Characters:
    """A token's text depends on what precedes it: a tokenizer may drop the space at the start of a text."""

    def __init__(self, backend: Any, prompt: Sequence[int], hidden: set[int]) -> None:
        self._backend = backend
        self._hidden = hidden
        self._held: list[int] = []
        before = [token for token in prompt if token not in hidden]
        if not self._decode(before[-_LOOK_BACK:]).endswith(_REPLACEMENT):
            before = before[-_LOOK_BACK:]
        elif self._decode(before).endswith(_REPLACEMENT):
            before = []  # The stream would take the prompt for unfinished, and show it.
        self._stream = DecodeStream(before, skip_special_tokens=False)

    def push(self, token: int) -> str:
        if token in self._hidden:
            return ""
        self._held.append(token)
        try:
            text = self._stream.step(self._backend, token)
        except Exception:  # An invalid byte has changed the text of a run of byte tokens that was shown.
            text = self._decode(self._held)
            self._stream = DecodeStream([token], skip_special_tokens=False)
        if text:
            self._held = []
        return text or ""

    def flush(self) -> str:
        return self._decode(self._held).rstrip(_REPLACEMENT)

    def _decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))


def _load(folder: Path) -> Any:
    # The config only chooses the class. Transformers would refuse the whole of it for keys that are not read.
    given = optional_json(folder / "config.json")
    names = {key: given[key] for key in ("tokenizer_class", "model_name") if key in given}
    config = config_class(str(given.get("model_type")).lower())(name_or_path=str(folder), **names)
    files = [path for pattern in _TEXT_FILES for path in sorted(folder.glob(pattern))]
    with _as_utf8(folder, files) as readable:
        try:
            tokenizer = transformers().AutoTokenizer.from_pretrained(
                readable,
                config=config,
                trust_remote_code=False,
                local_files_only=True,
                mistral_format=False,
                model_max_length=sys.maxsize,  # The model's own context is the limit.
            )
        except Exception as error:  # The libraries raise no narrower class.
            for path in files:
                if path.suffix == ".json":
                    read_json(path)  # It names the file, which their messages do not.
            cause = " ".join(str(error).split())
            raise CheckpointError(
                f"{folder}: not a valid tokenizer: {type(error).__name__}: {cause}"
            ) from None
    if not getattr(tokenizer, "is_fast", False):
        raise UnsupportedError(f"{folder}: {type(tokenizer).__name__} is not built on the tokenizers library")
    return tokenizer


@contextmanager
def _as_utf8(folder: Path, files: list[Path]) -> Iterator[Path]:
    """The folder, or a stand-in if one of `files` has a byte order mark, which Transformers does not read."""
    texts = {path: read_text(path).encode() for path in files}
    if all(text[:3] == read_bytes(path, 3) for path, text in texts.items()):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        for path, text in texts.items():
            copy = scratch / path.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(text)
        for path in folder.iterdir():
            if not (link := Path(scratch, path.name)).exists():
                link.symlink_to(path.absolute())
        yield Path(scratch)
