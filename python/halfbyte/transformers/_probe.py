"""Finds out whether a model can use the cache, and whether the cache can do its rotations.

Quantized keys are accurate only if the cache sees them before the rotary embedding. Models apply that in many
ways: to interleaved or to only some channels, in only some layers, or before a norm. So the model is run on a
few tokens with and without it, and the cache rotates only where that gives the model's own queries and keys.
"""

import inspect
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from halfbyte._errors import ArgumentError, UnsupportedError
from halfbyte.transformers._attention import (
    EAGER_NAME,
    NAME,
    Scoring,
    Step,
    install_hooks,
    install_outer_hooks,
    running_step,
)
from halfbyte.transformers._cache_layers import RECURRENT, layer_types, new_layers

_TOKENS = 16
_FIXED_ROPES = ("default", "linear", "llama3", "proportional", "yarn")


@dataclass(frozen=True)
class Findings:
    frequencies: dict[int, list[float]]
    """What the pages turn by, in the layers where they do."""

    model_rotates: bool
    """The model has a rotary embedding that the cache cannot apply."""

    needs_eager: bool
    """It has a soft cap or sinks."""


class _Recording(Step):
    """Attention gives zeros, so that nothing in a later layer depends on the rotations of an earlier one."""

    def __init__(self, cache: object, unrotated_axes: tuple[int, ...]) -> None:
        """Positions become 0 if they have one of these numbers of axes."""
        super().__init__(cache)
        self._unrotated_axes = unrotated_axes
        self.heads: dict[int, torch.Tensor] = {}
        """Each layer's keys and the queries that attend to them, as [tokens, heads, head_size]."""
        self.scorings: list[Scoring] = []

    def see_padding(self, mask: torch.Tensor | None, sequences: int, tokens: int) -> None:
        pass

    def model_positions(self, positions: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(positions) if positions.ndim in self._unrotated_axes else positions

    def attend(self, layer: int, scoring: Scoring, queries: torch.Tensor, *new: torch.Tensor) -> torch.Tensor:
        if new and new[0].shape != new[1].shape:
            raise UnsupportedError("a halfbyte Cache needs keys and values of one size")
        self.scorings.append(scoring)
        if not new and any(each.sinks is not None for each in self.scorings):
            raise UnsupportedError("a halfbyte Cache has no sinks where layers share their keys")
        self.heads[layer] = torch.cat(
            [queries[0].cpu(), new[0][0].cpu() if new else self.heads[layer]], dim=1
        )
        return torch.zeros_like(queries, memory_format=torch.contiguous_format)

    def commit(self) -> None:
        pass


class _Probe(transformers.Cache):
    def __init__(self, config: Any, unrotated_axes: tuple[int, ...]) -> None:
        super().__init__(layers=new_layers(config, (None, None), {}))
        self.step = _Recording(self, unrotated_axes)

    def _halfbyte_step(self, decoder: Any) -> Step:
        return self.step

    def update(self, keys: Any, values: Any, layer_idx: int, *others: Any, **options: Any) -> Any:
        assert running_step() is self.step
        self.step.offer(layer_idx, keys, values)
        return keys, values


def prepare(model: Any) -> tuple[Any, Findings]:
    """Switches the model's decoder to halfbyte's attention, and returns it. A refused one stays as it was."""
    if not isinstance(model, transformers.PreTrainedModel):
        raise ArgumentError(f"model: expected a Transformers model, found {type(model).__name__}")
    decoder = model.get_decoder()
    kinds = set(getattr(decoder.config, "layer_types", None) or ())
    if kinds != {RECURRENT}:
        kinds -= {"full_attention", "sliding_attention", RECURRENT}
    if model.config.is_encoder_decoder or kinds:
        what = f"{min(kinds)} layers" if kinds else "an encoder"
        raise UnsupportedError(f"{type(model).__name__}: a halfbyte Cache cannot serve {what}")

    if decoder.training:
        raise ArgumentError("model: expected one in evaluation mode, found one in training mode")

    before = decoder.config._attn_implementation
    if not hasattr(decoder, "_halfbyte_findings"):
        decoder.config._attn_implementation = NAME
        rotaries = [module for module in decoder.modules() if _is_rotary(module)]
        rotary = rotaries[0] if len(rotaries) == 1 and _has_fixed_frequencies(rotaries[0]) else None
        hooks = install_hooks(decoder, rotary)
        # With an axis more, the positions of an image's tokens are no count. Those of text still are.
        axes = (2, 3) if model.config.get_text_config() is model.config else (2,)
        try:
            decoder._halfbyte_findings = _examine(decoder, rotary, axes, has_rope=bool(rotaries))
        except BaseException as error:
            decoder.config._attn_implementation = before
            for hook in hooks:
                hook.remove()
            if not isinstance(error, UnsupportedError | TypeError | AttributeError | KeyError | ValueError):
                raise
            # A model with attention of its own trips over the mask, the cache or the function's name.
            reason = error if isinstance(error, UnsupportedError) else "its attention cannot be replaced"
            raise UnsupportedError(f"{type(model).__name__}: {reason}") from error
    install_outer_hooks(model.base_model, decoder)
    decoder.config._attn_implementation = EAGER_NAME if decoder._halfbyte_findings.needs_eager else NAME
    return decoder, decoder._halfbyte_findings


def warn_of_rotated_keys(model: Any) -> None:
    warnings.warn(
        f"the cache cannot apply the rotary embedding of {type(model).__name__}, so large key channels lose "
        "accuracy; the default key_bits avoids that",
        RuntimeWarning,
        stacklevel=3,
    )


def _is_rotary(module: torch.nn.Module) -> bool:
    return any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False))


def _has_fixed_frequencies(rotary: Any) -> bool:
    """Some have a kind of rope for each type of layer."""
    kinds = getattr(rotary, "rope_type", None)
    return all(kind in _FIXED_ROPES for kind in (kinds.values() if isinstance(kinds, dict) else [kinds]))


def _examine(decoder: Any, rotary: Any, axes: tuple[int, ...], has_rope: bool) -> Findings:
    rotated = _record(decoder, ())
    needs_eager = any(each.soft_cap or each.sinks is not None for each in rotated.scorings)
    untouched = Findings({}, has_rope, needs_eager)
    if rotary is None:
        return untouched
    kinds, found = layer_types(decoder.config), {}
    for layer, plain in _record(decoder, axes).heads.items():
        if not torch.equal(plain, turned := rotated.heads[layer]):
            frequencies = getattr(rotary, f"{kinds[layer]}_inv_freq", getattr(rotary, "inv_freq", None))
            if frequencies is None or not _turns_into(plain, frequencies.double().cpu(), turned):
                return untouched
            found[layer] = frequencies.tolist()
    return replace(untouched, frequencies=found, model_rotates=False) if found else untouched


def _record(decoder: Any, unrotated_axes: tuple[int, ...]) -> _Recording:
    embedding = decoder.get_input_embeddings().weight
    tokens = torch.linspace(0, len(embedding) - 1, _TOKENS, device=embedding.device).long()
    probe = _Probe(decoder.config, unrotated_axes)
    keyword = "cache" if "cache" in inspect.signature(decoder.forward).parameters else "past_key_values"
    with torch.no_grad():
        decoder(input_ids=tokens[None], use_cache=True, **{keyword: probe})
    attending = [layer for layer, kind in enumerate(layer_types(decoder.config)) if kind != RECURRENT]
    if len(probe.step.scorings) != len(attending) or not probe.step.heads.keys() <= set(attending):
        raise UnsupportedError("not every layer uses the cache and the attention interface of Transformers")
    return probe.step


def _turns_into(plain: torch.Tensor, frequencies: torch.Tensor, turned: torch.Tensor) -> bool:
    """Each pair of channels is held to its own length, so that the large ones hide nothing."""
    channels = 2 * len(frequencies)
    if channels > plain.shape[-1] or not torch.equal(plain[..., channels:], turned[..., channels:]):
        return False
    if channels < plain.shape[-1] and len(frequencies) % 2:  # A GPU turns only an even number of pairs.
        return False
    before, after = (torch.complex(*x[..., :channels].double().chunk(2, dim=-1)) for x in (plain, turned))
    angles = torch.arange(_TOKENS)[:, None, None] * frequencies
    expected = before * torch.polar(torch.ones_like(angles), angles)
    precision = torch.finfo(plain.dtype)
    return bool(
        ((after - expected).abs() <= (4 * precision.eps + 1e-4) * before.abs() + precision.tiny).all()
    )
