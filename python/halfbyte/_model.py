"""Loading a language model and generating from it."""

from __future__ import annotations

import dataclasses
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from halfbyte import _arguments, _core
from halfbyte._devices import starting
from halfbyte._errors import ArgumentError, OutOfMemoryError, UnsupportedError
from halfbyte._generation.continuations import Continuation, TextContinuation
from halfbyte._generation.reader import Reader
from halfbyte._generation.sampling import Sampling, SamplingOptions, TokenMask
from halfbyte._generation.stream import Stream
from halfbyte._models import rwkv_state
from halfbyte._models.chat_defaults import ChatDefaults
from halfbyte._models.families import Source, open_source
from halfbyte._models.options import Progress, model_options
from halfbyte._models.rwkv_source import RwkvSource
from halfbyte._models.rwkv_state import RwkvState
from halfbyte._text.messages import Messages
from halfbyte._text.tokenizer import Tokenizer
from halfbyte._text.world_chat import WorldText

if TYPE_CHECKING:
    from typing_extensions import Unpack

_TokenIds = Sequence[int] | NDArray[np.integer[Any]]

# RWKV-7 has no context that would end a reply which goes round in circles.
_LONGEST_RWKV_REPLY = 32768


def load(
    path_or_hub_id: str | os.PathLike[str],
    device: str = "auto",
    dtype: object = None,
    weights: str | None = None,
    kv_cache: str | None = None,
    activations: str = "auto",
    max_context: int | None = None,
    revision: str | None = None,
    *,
    head: str | None = None,
    state_dtype: object = None,
    vocabulary: str | os.PathLike[str] | None = None,
    batch_invariant: bool = False,
    max_batch: int = 256,
    prefill_chunk: int | None = None,
    max_cache_tokens: int | None = None,
    reuse_prefixes: bool = True,
    progress: Progress | None = None,
) -> Model:
    """Loads a decoder such as Llama, Qwen, Gemma or gpt-oss, or RWKV-7, dense or quantized.

    Args:
        path_or_hub_id: A folder, or the id of a model on the Hugging Face Hub. For RWKV-7 also a
            .pth or safetensors file, which on the Hub is named as OWNER/REPOSITORY/FILE.
        device: "auto", "cpu", "cuda" or "cuda:N".
        dtype: Of the activations and an unquantized cache. By default float32 on the CPU. On a GPU it is
            bfloat16 for Gemma 3, gpt-oss and a decoder that was saved in that or float32, else float16.
        weights: "int8" or "int4" rounds a dense checkpoint while loading.
        kv_cache: "int8" or "int4" stores keys and values in that many bits.
        activations: "float" never quantizes them; "auto" and "int8" use int8 blocks on the CPU; "fp8"
            reads prompts faster on Hopper, at some cost in accuracy.
        max_context: Lowers the limit on the length of a sequence.
        revision: A branch, tag or commit on the Hub.
        head: "int8" or "int4" rounds a dense output head while loading.
        state_dtype: Of an RWKV-7 model's state: float32, the default, or float16.
        vocabulary: The World vocabulary of an RWKV-7 model. By default the one beside it, or that of the
            `rwkv` package.
        batch_invariant: Makes each request's bits independent of the others, at some cost in speed.
        max_batch: The most requests that run at once.
        prefill_chunk: The tokens of a step that reads prompts. By default 2048 on a GPU and 256 on the CPU.
        max_cache_tokens: Limits the cache of all requests and kept prefixes. By default the free memory does.
        reuse_prefixes: Keeps what earlier requests have read, so that later ones need not read it again.
        progress: Is called with the number of weights loaded so far, and their total.
    """
    options = model_options(device, dtype, weights, kv_cache, activations, head, state_dtype)
    options.batch_invariant = bool(batch_invariant)
    options.reuse_prefixes = bool(reuse_prefixes)
    options.max_batch = _arguments.whole_number("max_batch", max_batch, 1)
    if prefill_chunk is not None:
        options.prefill_chunk = _arguments.whole_number("prefill_chunk", prefill_chunk, 1)
    if max_cache_tokens is not None:
        options.max_cache_tokens = _arguments.whole_number("max_cache_tokens", max_cache_tokens, 1)
    with starting(options.device):
        return Model(open_source(path_or_hub_id, revision, options, max_context, vocabulary), progress)


class Model:
    """A language model on one device, made by `load`. Calls from several threads are batched together."""

    def __init__(self, source: Source, progress: Progress | None) -> None:
        self._path = source.path
        self._config = source.config
        self._device = str(source.options.device)
        self._dtype = source.dtype.name
        self._tokenizer = source.tokenizer()
        self._missing_tokenizer = source.missing_tokenizer
        ends = source.end_tokens(self._tokenizer)
        self._end_tokens = sorted(token for token in ends if 0 <= token < self.vocabulary_size)
        self._chat_defaults = ChatDefaults(source.path, rwkv=isinstance(source, RwkvSource))
        self._engine = source.load(progress)
        self._states = source.states() if isinstance(source, RwkvSource) else None

    def __repr__(self) -> str:
        return f"<halfbyte.Model {str(self._path)!r} on {self.device}, {self.dtype}>"

    @property
    def device(self) -> str:
        return self._device

    @property
    def dtype(self) -> str:
        """Of the activations and an unquantized cache."""
        return self._dtype

    @property
    def vocabulary_size(self) -> int:
        return self._config.vocabulary_size

    @property
    def max_context(self) -> int:
        return self._config.max_context

    @property
    def has_chat_template(self) -> bool:
        """Whether `chat` knows how to write a conversation for this model."""
        return self._tokenizer is not None and self._tokenizer.has_chat_template

    @property
    def nbytes(self) -> int:
        """The memory that the weights, the cache and the buffers take now."""
        use = self._engine.memory_use()
        return use.weight_bytes + use.cache_bytes + use.buffer_bytes

    def stats(self) -> _core.ModelStats:
        """The requests and the cache's pages as of the last step, and counts since loading."""
        return self._engine.stats()

    def encode(self, text: str) -> list[int]:
        """The token ids of a prompt."""
        if not isinstance(text, str):
            raise ArgumentError(f"text: expected a string, found {type(text).__name__}")
        return self._require_tokenizer().encode(text)

    def decode(self, token_ids: _TokenIds) -> str:
        """The text of token ids, without the special tokens."""
        return self._require_tokenizer().decode(self._ids("token_ids", token_ids))

    def logits(self, token_ids: _TokenIds, state: RwkvState | None = None) -> NDArray[np.float32]:
        """The logits after each token, from `state` or afresh: float32 [tokens, vocabulary]."""
        ids = self._ids("token_ids", token_ids)
        if not 1 <= len(ids) <= self.max_context:
            raise ArgumentError(f"token_ids: expected 1 to {self.max_context} tokens, found {len(ids)}")
        try:
            logits = np.empty((len(ids), self.vocabulary_size), np.float32)
        except MemoryError:
            raise OutOfMemoryError(f"out of host memory for the logits of {len(ids)} tokens") from None
        self._engine.logits(ids, logits, self._state_values(state))
        return logits

    def prefill(self, prompt: str | _TokenIds, state: RwkvState | None = None) -> RwkvState:
        """For RWKV-7: the state after a text or token ids, read from `state` or afresh."""
        states = self._require_states()
        ids = self.encode(prompt) if isinstance(prompt, str) else self._ids("prompt", prompt)
        return RwkvState(self._engine.prefill(ids, self._state_values(state)), states.owner)

    def load_state(self, path: str | os.PathLike[str]) -> RwkvState:
        """For RWKV-7: reads a file of `RwkvState.save`, or of state tuning."""
        return self._require_states().read(path)

    @overload
    def generate(  # type: ignore[overload-overlap]  # A string is also a sequence of strings.
        self,
        prompts: str,
        max_tokens: int | None = ...,
        temperature: float | None = ...,
        **options: Unpack[SamplingOptions],
    ) -> str: ...
    @overload
    def generate(
        self,
        prompts: Sequence[str],
        max_tokens: int | None = ...,
        temperature: float | None = ...,
        **options: Unpack[SamplingOptions],
    ) -> list[str]: ...
    @overload
    def generate(
        self,
        prompts: Sequence[int],
        max_tokens: int | None = ...,
        temperature: float | None = ...,
        **options: Unpack[SamplingOptions],
    ) -> list[int]: ...
    @overload
    def generate(
        self,
        prompts: Sequence[str | _TokenIds] | _TokenIds,
        max_tokens: int | None = ...,
        temperature: float | None = ...,
        **options: Unpack[SamplingOptions],
    ) -> list[Any]: ...

    def generate(
        self,
        prompts: object,
        max_tokens: int | None = 64,
        temperature: float | None = None,
        **options: Unpack[SamplingOptions],
    ) -> Any:
        """The continuation of a prompt, or of each in a list. Text gives text, and token ids give token ids.

        Args:
            prompts: A string or a list of token ids, or a list of those.
            max_tokens: The most new tokens, or None. A continuation also ends when the context is full.
            temperature: 0 is greedy. That is the default, but with `top_k`, `top_p` or `min_p` it is 1.
            top_k: Samples from this many likeliest tokens. 0, the default, keeps all.
            top_p: Samples from the fewest likeliest tokens that have this much probability.
            min_p: Samples from the tokens that are at least this many times as likely as the likeliest.
            seed: Prompt i draws with `seed + i`. By default it is random.
            stop: Text that ends a continuation, and is left out of it.
            stop_tokens: Token ids that do so, beside the checkpoint's end-of-sequence tokens.
            ignore_eos: Goes on past the checkpoint's end-of-sequence tokens.
            presence_penalty: Lowers the logit of each token that has been generated.
            frequency_penalty: Lowers it by this much more for each time.
            penalty_decay: Multiplies those counts after every step.
            repetition_penalty: Divides the positive logits of the prompt's and the generated tokens, and
                multiplies their negative ones.
            logit_bias: From token ids to what is added to their logits.
            token_mask: Is called before each token with those generated so far. It returns a boolean for each
                token of the vocabulary, or those as the bits of 32-bit words, or None to allow all.
            state: For RWKV-7: what the model has read before each prompt.
        """
        _refuse_logprobs(options)
        sampling = Sampling.of(max_tokens, temperature, options, {})
        if isinstance(prompts, str):
            return self._complete([self._continuation(prompts, sampling)], sampling)[0]
        items = _arguments.as_list("prompts", prompts, "a string, token ids or a list of those")
        if items and isinstance(items[0], numbers.Number):
            return self._complete([self._continuation(items, sampling)], sampling)[0]
        return self._complete([self._continuation(item, sampling) for item in items], sampling)

    @overload
    def stream(
        self,
        prompt: str,
        max_tokens: int | None = ...,
        temperature: float | None = ...,
        **options: Unpack[SamplingOptions],
    ) -> Stream[str]: ...
    @overload
    def stream(
        self,
        prompt: _TokenIds,
        max_tokens: int | None = ...,
        temperature: float | None = ...,
        **options: Unpack[SamplingOptions],
    ) -> Stream[int]: ...

    def stream(
        self,
        prompt: object,
        max_tokens: int | None = 64,
        temperature: float | None = None,
        **options: Unpack[SamplingOptions],
    ) -> Stream[Any]:
        """`generate` for one prompt, piece by piece. No piece splits a character or shows a stop string.

        With `logprobs=k` or `prompt_logprobs=k`, the stream's members of those names have the log-probability
        of each token, and of the k likeliest in its place.
        """
        sampling = Sampling.of(max_tokens, temperature, options, {})
        continuation = self._continuation(prompt, sampling)
        return Stream(self._start([continuation], sampling))

    def chat(
        self,
        messages: Messages,
        max_tokens: int | None = None,
        temperature: float | None = None,
        *,
        template_variables: Mapping[str, Any] | None = None,
        **options: Unpack[SamplingOptions],
    ) -> str:
        """The reply to messages such as `[{"role": "user", "content": "Hi"}]`. Options are as in `generate`.

        Those left out come from the checkpoint's `generation_config.json`, so a reply may be sampled.
        `template_variables` go to the checkpoint's chat template, such as `{"enable_thinking": False}`.
        """
        _refuse_logprobs(options)
        return "".join(
            self.stream_chat(
                messages, max_tokens, temperature, template_variables=template_variables, **options
            )
        )

    def stream_chat(
        self,
        messages: Messages,
        max_tokens: int | None = None,
        temperature: float | None = None,
        *,
        template_variables: Mapping[str, Any] | None = None,
        **options: Unpack[SamplingOptions],
    ) -> Stream[str]:
        """`chat`, piece by piece."""
        sampling = Sampling.of(max_tokens, temperature, options, self._chat_defaults.read())
        if not isinstance(template_variables, Mapping | None):
            raise ArgumentError(f"template_variables: expected a mapping, found {template_variables!r:.60}")
        tokenizer = self._require_tokenizer()
        prompt = tokenizer.encode_chat(messages, template_variables, self.max_context)
        stops = [*sampling.stop_strings(), *tokenizer.reply_stops]
        start = tokenizer.reply_start(template_variables)
        continuation = TextContinuation(prompt, tokenizer.decoder(None, stops), stops, start)
        return Stream(self._start([continuation], sampling))

    def _require_tokenizer(self) -> Tokenizer | WorldText:
        if self._tokenizer is None:
            raise ArgumentError(
                f"{self._path} has {self._missing_tokenizer}, so this model takes token ids, not text"
            )
        return self._tokenizer

    def _require_states(self) -> rwkv_state.States:
        if self._states is None:
            raise UnsupportedError(f"state: only an RWKV-7 model has one, and {self._path} is none")
        return self._states

    def _state_values(self, state: object) -> _core.RwkvState | None:
        return None if state is None else self._require_states().values(state)

    def _ids(self, name: str, values: object) -> list[int]:
        return _arguments.token_ids(name, values, self.vocabulary_size)

    def _continuation(self, prompt: object, sampling: Sampling) -> Continuation:
        stops = sampling.stop_strings()
        if isinstance(prompt, str):
            tokenizer = self._require_tokenizer()
            if not prompt:  # A BOS token would hide the mistake.
                raise ArgumentError("prompt: expected some text, found an empty string")
            ids = tokenizer.encode(prompt, self.max_context)
            return TextContinuation(ids, tokenizer.decoder(ids, stops), stops)
        if stops:
            raise ArgumentError("stop: stop strings need text prompts; with token ids use stop_tokens")
        return Continuation(self._ids("prompt", prompt))

    def _start(
        self,
        continuations: Sequence[Continuation],
        sampling: Sampling,
        token_masks: Sequence[TokenMask] | None = None,
    ) -> Reader:
        """`token_masks` has one for each continuation, in place of the one that they would share."""
        if sampling.max_tokens is None and self._states is not None:
            sampling = dataclasses.replace(sampling, max_tokens=_LONGEST_RWKV_REPLY)
        prompts = [continuation.prompt for continuation in continuations]
        state = self._state_values(sampling.state)
        requests = sampling.requests(prompts, self._end_tokens, self.vocabulary_size, state)
        masks: Sequence[TokenMask | None] = token_masks or [sampling.token_mask] * len(continuations)
        if sampling.max_tokens == 0:  # No token is drawn, so the engine takes no mask.
            masks = [None] * len(continuations)
        for request, mask in zip(requests, masks, strict=True):
            request.masked = mask is not None
        return Reader(self._engine.start(requests), continuations, masks, self.vocabulary_size)

    def _complete(self, continuations: list[Continuation], sampling: Sampling) -> list[Any]:
        pieces: list[list[Any]] = [[] for _ in continuations]
        with closing(self._start(continuations, sampling)) as reader:
            while found := reader.read(wait=True):
                pieces[found[0]].append(found[1])
        return [continuation.join(made) for continuation, made in zip(continuations, pieces, strict=True)]


class ModelParts(NamedTuple):
    """What the server needs of a model beyond its public members."""

    path: Path
    tokenizer: Tokenizer | WorldText | None
    end_tokens: list[int]
    longest_reply: int  # Without `max_tokens`.
    chat_defaults: ChatDefaults
    start: Callable[[Sequence[Continuation], Sampling, Sequence[TokenMask] | None], Reader]

    @staticmethod
    def of(model: Model) -> ModelParts:
        longest = model.max_context if model._states is None else _LONGEST_RWKV_REPLY
        return ModelParts(
            model._path, model._tokenizer, model._end_tokens, longest, model._chat_defaults, model._start
        )


def _refuse_logprobs(options: Mapping[str, Any]) -> None:
    for name in ("logprobs", "prompt_logprobs"):
        if options.get(name) is not None:
            raise ArgumentError(f"{name}: only a Stream has them; use stream or stream_chat")
