"""The attention function "halfbyte", and the hooks that tell it when a halfbyte cache is in use.

While a decoder runs with such a cache, that thread has a `Step`. Without one, masks and attention are those
of "sdpa", so a prepared model still works with every other cache. As "sdpa" has neither soft caps nor sinks,
models with those get "halfbyte_eager", which is "eager" without a step.
"""

import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, eager_mask, sdpa_mask

from halfbyte._errors import ArgumentError, UnsupportedError

NAME = "halfbyte"
EAGER_NAME = "halfbyte_eager"

# What some models pass to attention, and KvCache does not compute.
_EXTRAS = {"dropout": "dropout", "position_bias": "a position bias"}


@dataclass(frozen=True)
class Scoring:
    """As the arguments of `KvCache`."""

    scale: float
    window: int | None = None
    soft_cap: float | None = None
    sinks: torch.Tensor | None = None


@dataclass(frozen=True)
class _Mask:
    """Stands for a mask tensor."""

    causal: bool
    window: int | None

    def __getitem__(self, index: Any) -> "_Mask":
        """Gemma 4 keeps only the rows of the last queries, for its layers that store no keys."""
        match index:
            case (_, _, slice(start=int(start), stop=None, step=None), slice(start=None, stop=None)) if (
                start <= 0
            ):
                return self
        raise UnsupportedError("this model changes its attention mask")


class Step(ABC):
    """One forward pass of a decoder."""

    def __init__(self, cache: object) -> None:
        self.cache = cache
        self.knows_padding = False
        self._offered: tuple[int, torch.Tensor, torch.Tensor] | None = None
        self._taken: list[tuple[int, weakref.ref[torch.Tensor], weakref.ref[torch.Tensor]]] = []

    def offer(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Notes what the model has passed to the cache's `update`. Attention stores it."""
        if self._offered:
            raise UnsupportedError("this model does not use the attention interface of Transformers")
        self._offered = layer, keys, values

    def take(self, keys: torch.Tensor, values: torch.Tensor) -> tuple[int, bool]:
        """The layer that these were offered for, and whether they are new, or shared by a later layer."""
        offered, self._offered = self._offered, None
        if offered is None:
            for layer, taken_keys, taken_values in self._taken:
                if taken_keys() is keys and taken_values() is values:
                    return layer, False
        elif offered[1] is keys and offered[2] is values:
            self._taken.append((offered[0], weakref.ref(keys), weakref.ref(values)))
            return offered[0], True
        raise UnsupportedError("this model attends to other keys and values than those that it caches")

    @abstractmethod
    def see_padding(self, mask: torch.Tensor | None, sequences: int, tokens: int) -> None:
        """`mask` is [sequences, earlier and new tokens], and false for padding."""

    @abstractmethod
    def model_positions(self, positions: torch.Tensor) -> torch.Tensor:
        """What is left of `positions` for the model's rotary embedding to turn by.

        They are [sequences, tokens], or have one such matrix for each axis of an image.
        """

    @abstractmethod
    def attend(self, layer: int, scoring: Scoring, queries: torch.Tensor, *new: torch.Tensor) -> torch.Tensor:
        """`new` is the layer's keys and values, or nothing if the pass has stored them already.

        All are [sequences, tokens, heads, head_size], and end with the pass's last token.
        """

    @abstractmethod
    def commit(self) -> None:
        """The pass has succeeded."""


class _Running(threading.local):
    step: Step | None = None
    coming: Step | None = None  # While a model around the decoder prepares the pass.


_running = _Running()


def running_step() -> Step | None:
    return None if torch.compiler.is_compiling() else _running.step


def install_hooks(decoder: Any, rotary: torch.nn.Module | None) -> list[Any]:
    """A cache among the decoder's arguments takes part if it has the method `_halfbyte_step(decoder)`."""
    hooks = [
        decoder.register_forward_pre_hook(_begin, with_kwargs=True),
        decoder.register_forward_hook(_end, always_call=True),
    ]
    if rotary is not None:
        hooks.append(rotary.register_forward_pre_hook(_share_rotation, with_kwargs=True))
    return hooks


def install_outer_hooks(outer: Any, decoder: Any) -> None:
    """A model that also takes images may make the masks before it calls its decoder."""
    if outer is not decoder and not hasattr(outer, "_halfbyte_hooked"):
        outer.register_forward_pre_hook(partial(_begin_outside, decoder), with_kwargs=True)
        outer.register_forward_hook(_end_outside, always_call=True)
        outer._halfbyte_hooked = True


def _new_step(decoder: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Step | None:
    cache = next(
        (value for value in (*arguments, *options.values()) if hasattr(value, "_halfbyte_step")), None
    )
    if torch.compiler.is_compiling():
        if cache is not None:
            raise UnsupportedError("a halfbyte Cache cannot be used in a compiled model")
        return None
    coming = _running.coming
    _running.step = _running.coming = None  # PyTorch calls no hook after a KeyboardInterrupt.
    if cache is None:
        return None
    if (found := decoder.config._attn_implementation) not in (NAME, EAGER_NAME):
        raise ArgumentError(f"attn_implementation: expected {NAME} with this cache, found {found}")
    return coming if coming and coming.cache is cache else cache._halfbyte_step(decoder)


def _begin_outside(decoder: Any, outer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    _end_outside()
    if step := _new_step(decoder, arguments, options):
        _running.coming = step


def _end_outside(*call: Any) -> None:
    if not torch.compiler.is_compiling():
        _running.coming = None


def _begin(decoder: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    if step := _new_step(decoder, arguments, options):
        _running.step = step


def _end(decoder: Any, arguments: tuple[Any, ...], output: Any) -> None:
    if step := running_step():
        _running.step = None
        if output is not None:
            step.commit()


def _share_rotation(rotary: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """At position 0 a rotary embedding only applies its scale, if it has one."""
    step = running_step()
    if step is None or not step.knows_padding:  # Tokens can be counted only once the mask has been seen.
        return None
    positions = options.get("position_ids", arguments[1] if len(arguments) > 1 else None)
    if not isinstance(positions, torch.Tensor) or positions.ndim not in (2, 3):
        return None
    if "position_ids" in options:
        return arguments, {**options, "position_ids": step.model_positions(positions)}
    return (arguments[0], step.model_positions(positions), *arguments[2:]), options


def _mask(usual: Callable[..., Any], /, **options: Any) -> Any:
    window = options.get("local_size")
    # Transformers forbids the skip as soon as anything is laid over the causal mask.
    plain = options.get("allow_is_causal_skip", False)
    causal = plain and (window is not None or options.get("mask_function") is causal_mask_function)
    step = running_step()
    if step is None and causal and not torch.compiler.is_compiling():
        step = _running.coming
    if step is None:
        return usual(**options)
    step.see_padding(options.get("attention_mask"), options["batch_size"], options["q_length"])
    step.knows_padding = True
    return _Mask(causal, window)


def _attention(
    usual: Callable[..., Any],
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    **options: Any,
) -> Any:
    step = running_step()
    if step is None:
        return usual(module, query, key, value, attention_mask, **options)
    layer, is_new = step.take(key, value)
    if not isinstance(attention_mask, _Mask) or not attention_mask.causal:
        raise UnsupportedError(
            "a halfbyte Cache takes only a causal mask, with padding given by a 2D mask, and no token types "
            "that let an image attend both ways"
        )
    for name, extra in _EXTRAS.items():
        if isinstance(options.get(name), torch.Tensor) or options.get(name):
            raise UnsupportedError(f"a halfbyte Cache has no attention with {extra}")
    scoring = Scoring(
        float(options.get("scaling") or query.shape[-1] ** -0.5),
        attention_mask.window,
        options.get("softcap"),
        options.get("s_aux"),
    )
    tensors = (query, key, value) if is_new else (query,)
    return step.attend(layer, scoring, *(x.transpose(1, 2) for x in tensors)), None


def _eager_attention(module: Any, *arguments: Any, **options: Any) -> Any:
    """Each model's file has its own."""
    for kind in type(module).__mro__:
        if eager := getattr(sys.modules.get(kind.__module__), "eager_attention_forward", None):
            return eager(module, *arguments, **options)
    raise UnsupportedError(f"{type(module).__name__}: without a halfbyte Cache, call set_attn_implementation")


AttentionInterface.register(NAME, partial(_attention, sdpa_attention_forward))
AttentionMaskInterface.register(NAME, partial(_mask, sdpa_mask))
AttentionInterface.register(EAGER_NAME, partial(_attention, _eager_attention))
AttentionMaskInterface.register(EAGER_NAME, partial(_mask, eager_mask))
