"""halfbyte's KV cache behind the `Cache` interface of Transformers."""

import math
from functools import partial
from typing import Any, Literal

import torch
import transformers

from halfbyte._arguments import whole_number
from halfbyte._errors import ArgumentError, UnsupportedError
from halfbyte._kv_cache import KvCache
from halfbyte.transformers._attention import Scoring, Step, running_step
from halfbyte.transformers._cache_layers import PagedLayer, new_layers, recorded_columns
from halfbyte.transformers._probe import prepare, warn_of_rotated_keys


class Cache(transformers.Cache):
    """Keys and values in 8 or 4 bits, for `generate` or a forward pass of one model.

    Making the first one switches the model to the attention function "halfbyte", which is "sdpa" (with soft
    caps or sinks, "eager") whenever it is given another cache. A call that raises leaves the cache as it was,
    unless it has changed the state of a recurrent layer.
    """

    def __init__(
        self, model: Any, key_bits: int | Literal["auto"] | None = "auto", value_bits: int | None = 8
    ) -> None:
        """`key_bits` and `value_bits` are 4 or 8, or None for the model's own type.

        "auto" is 8, but None where the model has a rotary embedding that the cache cannot apply.
        """
        for name, bits in (("key_bits", key_bits), ("value_bits", value_bits)):
            if bits not in (4, 8, None) and (name, bits) != ("key_bits", "auto"):
                raise ArgumentError(f"{name}: expected 4, 8 or None, found {bits!r}")
        self._decoder, findings = prepare(model)
        if key_bits == "auto":
            key_bits = None if findings.model_rotates else 8
        if findings.model_rotates and key_bits:
            warn_of_rotated_keys(model)
        self._new_layers = partial(
            new_layers, self._decoder.config, (key_bits, value_bits), findings.frequencies
        )
        super().__init__(layers=self._new_layers())
        self._rotates = bool(findings.frequencies)
        self._quantizes_keys = key_bits is not None
        self._real = torch.ones(0, 0, dtype=torch.bool, device="cpu")  # [sequences, columns]
        self._starts: torch.Tensor | None = None  # Each sequence's first position, if they have to count up.
        self._unfinished = False  # Some layers may hold the tokens of a pass that failed.

    @property
    def nbytes(self) -> int:
        """The memory that the cache holds on its devices."""
        states = [
            state
            for layer in self._recurrent
            for state in (*layer.conv_states.values(), *layer.recurrent_states.values())
            if state is not None
        ]
        return sum(held.nbytes for held in (*self._pages, *states))

    @property
    def batch_size(self) -> int:
        return len(self._real) or -1

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return int(self._real.shape[1])

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *others: Any, **options: Any) -> Any:
        step = running_step()
        if step is None or step.cache is not self:
            raise ArgumentError("cache: expected one that was made for this model, found another's")
        step.offer(layer_idx, key_states, value_states)
        return self.layers[layer_idx].update(key_states, value_states)

    def crop(self, tokens_to_remove: int) -> None:
        """Takes back the last `-tokens_to_remove` columns."""
        columns = self._real.shape[1]
        removed = -whole_number("tokens_to_remove", int(tokens_to_remove), -columns, 0)
        if removed < columns:
            self._recover()
            if any(recorded_columns(layer) < removed for layer in self._recurrent):
                raise UnsupportedError(f"crop: the recurrent layers have no state from {removed} tokens ago")
        if removed:
            self._keep(self._real[:, : columns - removed])
        for layer in self._recurrent:
            if layer.record_past:
                layer.crop(-removed)

    def reset(self) -> None:
        self._keep(self._real[:0, :0])

    def reorder_cache(self, beam_idx: Any) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._real)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Any) -> None:
        if self._real.numel():
            chosen = torch.arange(len(self._real), device="cpu")[
                torch.as_tensor(indices, device="cpu")
            ].tolist()
            for pages in self._pages:
                pages.select(chosen)
            for layer in self._recurrent:
                layer.reorder_cache(torch.tensor(chosen))
            self._real = self._real[chosen]
            self._starts = None if self._starts is None else self._starts[chosen]

    def __reduce__(self) -> Any:
        raise UnsupportedError("a halfbyte Cache cannot be copied; crop it to use a prefix again")

    def _halfbyte_step(self, decoder: Any) -> Step | None:
        if decoder is not self._decoder:
            return None
        self._recover()
        self._unfinished = True
        return _Step(self)

    @property
    def _paged(self) -> list[PagedLayer]:
        return [layer for layer in self.layers if isinstance(layer, PagedLayer)]

    @property
    def _recurrent(self) -> list[Any]:
        return [layer for layer in self.layers if not isinstance(layer, PagedLayer)]

    @property
    def _pages(self) -> list[KvCache]:
        """The narrowest window comes first, so that a crop which goes back too far changes nothing."""
        layers = sorted(self._paged, key=lambda layer: layer.scoring.window or math.inf)
        return [layer.pages for layer in layers if layer.pages]

    def _recover(self) -> None:
        """Takes back what a pass that failed has left."""
        if not self._unfinished:
            return
        columns = self._real.shape[1]
        if columns and any(layer.get_seq_length() != columns for layer in self._recurrent):
            raise ArgumentError("cache: a pass that failed has changed its recurrent layers; call reset()")
        self._keep(self._real)

    def _keep(self, real: torch.Tensor) -> None:
        """Cuts the pages back to these columns. Without any, all layers start afresh."""
        if real.numel():
            lengths = real.sum(dim=1).tolist()
            for pages in self._pages:
                pages.crop(lengths)
            for layer in self._paged:
                layer.columns = real.shape[1]
        else:
            real, self.layers = real[:0, :0], self._new_layers()
        self._real, self._unfinished = real, False


class _Step(Step):
    cache: Cache

    def __init__(self, cache: Cache) -> None:
        super().__init__(cache)
        self._starts = cache._starts
        self._real: torch.Tensor = cache._real  # With this step's columns, once they are known.
        self._checked_windows: set[int] = set()
        # By the number of last columns: each sequence's real tokens, and their places if any is padding.
        self._tokens: dict[int, tuple[list[int], tuple[torch.Tensor, ...]]] = {}

    def see_padding(self, mask: torch.Tensor | None, sequences: int, tokens: int) -> None:
        past = self.cache._real if self.cache._real.numel() else self.cache._real.new_ones(sequences, 0)
        if sequences != len(past):
            raise ArgumentError(f"input_ids: expected {len(past)} sequences as before, found {sequences}")
        shape = [sequences, past.shape[1] + tokens]
        self._real = past.new_ones(shape) if mask is None else mask.to("cpu", copy=True)
        if list(self._real.shape) != shape:
            raise ArgumentError(f"attention_mask: expected shape {shape}, found {list(self._real.shape)}")
        if not torch.equal(self._real[:, :-tokens], past):
            raise ArgumentError("attention_mask: expected the earlier columns as before, found others")

    def model_positions(self, positions: torch.Tensor) -> torch.Tensor:
        """The cache turns a token by its number in its sequence, and rotations add up."""
        if not self.cache._rotates:
            return positions
        tokens = positions.shape[-1]
        real = self._real[:, -tokens:]
        counts = self._real[:, :-tokens].sum(dim=1, keepdim=True) + real.cumsum(dim=1) - 1
        rest = (positions.cpu() - counts) * real
        if self.cache._quantizes_keys:
            self._check_steady(rest, real)
        return rest.to(positions.device) if rest.any() else torch.zeros_like(positions)

    def _check_steady(self, rest: torch.Tensor, real: torch.Tensor) -> None:
        """Large key channels keep their accuracy only if the model turns all of a sequence's keys alike."""
        starts = (rest if rest.ndim == 2 else rest[0]).gather(1, real.int().argmax(dim=1, keepdim=True))
        if self._starts is not None and self.cache._real.numel():
            starts = torch.where(self.cache._real.any(dim=1, keepdim=True), self._starts, starts)
        if ((rest != starts) & real).any():
            raise UnsupportedError(
                "position_ids: quantized keys need positions that rise by 1 with each token that is not "
                "padding; key_bits=None takes any"
            )
        self._starts = starts

    def attend(self, layer: int, scoring: Scoring, queries: torch.Tensor, *new: torch.Tensor) -> torch.Tensor:
        if scoring.window and scoring.window not in self._checked_windows:
            self._check_window(scoring.window)
        columns = queries.shape[1]
        if columns not in self._tokens:
            real = self._real[:, -columns:]
            self._tokens[columns] = (
                real.sum(dim=1).tolist(),
                () if real.all() else real.nonzero(as_tuple=True),
            )
        counts, places = self._tokens[columns]
        if not places:
            return self.cache.layers[layer].attend(scoring, counts, queries, *new)
        places = tuple(place.to(queries.device) for place in places)
        self._tokens[columns] = counts, places
        out = queries.new_zeros(queries.shape)
        out[places] = self.cache.layers[layer].attend(scoring, counts, *(x[places] for x in (queries, *new)))
        return out

    def _check_window(self, window: int) -> None:
        """The model's window counts columns and that of the pages counts tokens. They must show the same."""
        first = max(self.cache._real.shape[1], window)
        if first < self._real.shape[1] and not self._real.all():
            totals = self._real.cumsum(dim=1)
            hidden = totals[:, first - window : -window]
            if (self._real[:, first:] & (hidden > 0) & (totals[:, first:] - hidden < window)).any():
                raise UnsupportedError(
                    f"attention_mask: past the sliding window of {window} tokens, a halfbyte Cache takes no "
                    "padding between the tokens of a sequence"
                )
        self._checked_windows.add(window)

    def commit(self) -> None:
        self.cache._real, self.cache._unfinished = self._real, False
        self.cache._starts = self._starts
        for layer in self.cache._paged:
            layer.columns = self._real.shape[1]
