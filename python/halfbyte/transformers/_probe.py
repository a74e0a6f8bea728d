"""Finds out whether a model can use the cache, and whether the cache can do its rotations.

Quantized keys are accurate only if the cache sees them before the rotary embedding. Models apply that in many
ways: to interleaved or to only some channels, in only some layers, or before a norm. So the model is run on a
few tokens with and without it, and the cache rotates only where that gives the model's own queries and keys.
"""

import inspect
import warnings
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from halfbyte._errors import ArgumentError, UnsupportedError
from halfbyte.transformers._attention import NAME, Step, install_hooks, running_step

_TOKENS = 16


@dataclass(frozen=True)
class Rotations:
    frequencies: list[list[float] | None]
    """For each layer, what its cache turns by."""

    by_model: bool
    """The model has a rotary embedding that the cache cannot apply."""


class _Recording(Step):
    """Attention gives zeros, so that nothing in a later layer depends on the rotations of an earlier one."""

    def __init__(self, cache: object, unrotated: bool) -> None:
        super().__init__(cache)
        self._unrotated, self._knows_padding = unrotated, False
        self.heads: dict[int, torch.Tensor] = {}

    def see_padding(self, mask: torch.Tensor | None, sequences: int, tokens: int) -> None:
        self._knows_padding = True

    def model_positions(self, positions: torch.Tensor) -> torch.Tensor:
        """The cache can count tokens only once the model has shown its mask."""
        return torch.zeros_like(positions) if self._unrotated and self._knows_padding else positions

    def attend(
        self, layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, window: int | None
    ) -> torch.Tensor:
        if keys.shape != values.shape:
            raise UnsupportedError("a halfbyte Cache needs keys and values of one size")
        self.heads[layer] = torch.cat([queries[0], keys[0]], dim=1).cpu()
        return torch.zeros_like(queries, memory_format=torch.contiguous_format)

    def commit(self) -> None:
        pass


class _Probe(transformers.Cache):
    def __init__(self, unrotated: bool) -> None:
        super().__init__(layers=[])
        self.step = _Recording(self, unrotated)

    def _halfbyte_step(self, decoder: Any) -> Step:
        return self.step

    def update(self, keys: Any, values: Any, layer_idx: int, *others: Any, **options: Any) -> Any:
        assert running_step() is self.step
        self.step.offer(layer_idx, keys, values)
        return keys, values


def prepare(model: Any) -> tuple[Any, Rotations]:
    """Switches the model's decoder to halfbyte's attention, and returns it. A refused one stays as it was."""
    if not isinstance(model, transformers.PreTrainedModel):
        raise ArgumentError(f"model: expected a Transformers model, found {type(model).__name__}")
    decoder = model.get_decoder()
    kinds = set(getattr(decoder.config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if model.config.is_encoder_decoder or kinds:
        what = f"{min(kinds)} layers" if kinds else "an encoder"
        raise UnsupportedError(f"{type(model).__name__}: a halfbyte Cache cannot serve {what}")

    if decoder.training:
        raise ArgumentError("model: expected one in evaluation mode, found one in training mode")

    before = decoder.config._attn_implementation
    decoder.config._attn_implementation = NAME
    if not hasattr(decoder, "_halfbyte_rotations"):
        rotaries = [module for module in decoder.modules() if _is_rotary(module)]
        rotary = rotaries[0] if len(rotaries) == 1 and _has_fixed_frequencies(rotaries[0]) else None
        hooks = install_hooks(decoder, rotary)
        try:
            decoder._halfbyte_rotations = _find_rotations(decoder, rotary, by_model=bool(rotaries))
        except BaseException as error:
            decoder.config._attn_implementation = before
            for hook in hooks:
                hook.remove()
            if not isinstance(error, UnsupportedError | TypeError | AttributeError | KeyError):
                raise
            # A model with attention of its own trips over the mask, or over the function's name.
            reason = error if isinstance(error, UnsupportedError) else "its attention cannot be replaced"
            raise UnsupportedError(f"{type(model).__name__}: {reason}") from error
    return decoder, decoder._halfbyte_rotations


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
    return getattr(rotary, "rope_type", None) in ("default", "linear", "llama3", "yarn")


def _find_rotations(decoder: Any, rotary: Any, by_model: bool) -> Rotations:
    rotated = _record(decoder, unrotated=False)
    untouched = Rotations([None] * len(rotated), by_model)
    if rotary is None:
        return untouched
    frequencies = rotary.inv_freq.double().cpu()
    found: list[list[float] | None] = []
    for plain, turned in zip(_record(decoder, unrotated=True), rotated, strict=True):
        if torch.equal(plain, turned):
            found.append(None)
        elif _turns_into(plain, frequencies, turned):
            found.append(frequencies.tolist())
        else:
            return untouched
    return Rotations(found, by_model=False) if any(found) else untouched


def _record(decoder: Any, unrotated: bool) -> list[torch.Tensor]:
    """Each layer's queries and keys, as [tokens, heads, head_size]."""
    embedding = decoder.get_input_embeddings().weight
    tokens = torch.linspace(0, len(embedding) - 1, _TOKENS, device=embedding.device).long()
    probe = _Probe(unrotated)
    keyword = "cache" if "cache" in inspect.signature(decoder.forward).parameters else "past_key_values"
    with torch.no_grad():
        decoder(input_ids=tokens[None], use_cache=True, **{keyword: probe})
    heads = probe.step.heads
    if sorted(heads) != list(range(decoder.config.num_hidden_layers)):
        raise UnsupportedError("not every layer uses the cache and the attention interface of Transformers")
    return [heads[layer] for layer in sorted(heads)]


def _turns_into(plain: torch.Tensor, frequencies: torch.Tensor, turned: torch.Tensor) -> bool:
    """Each pair of channels is held to its own length, so that the large ones hide nothing."""
    if plain.shape[-1] != 2 * len(frequencies):
        return False
    before, after = (torch.complex(*x.double().chunk(2, dim=-1)) for x in (plain, turned))
    angles = torch.arange(_TOKENS)[:, None, None] * frequencies
    expected = before * torch.polar(torch.ones_like(angles), angles)
    precision = torch.finfo(plain.dtype)
    return bool(
        ((after - expected).abs() <= (4 * precision.eps + 1e-4) * before.abs() + precision.tiny).all()
    )
