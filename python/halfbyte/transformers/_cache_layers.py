"""The layers of a `Cache`: halfbyte's pages for attention, and the states of Transformers for recurrences."""

from typing import Any

import torch
import transformers

from halfbyte._errors import UnsupportedError
from halfbyte._kv_cache import KvCache
from halfbyte.transformers._attention import Scoring

RECURRENT = "linear_attention"


class PagedLayer(transformers.CacheLayerMixin):
    """Transformers counts columns of the batch, padding included. `pages` holds only the real tokens.

    A layer that attends to another one's keys and values has no pages.
    """

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, bits: tuple[int | None, int | None], frequencies: list[float] | None) -> None:
        super().__init__()
        self._bits, self._frequencies = bits, frequencies
        self.pages: KvCache | None = None
        self.columns = 0
        self.scoring = Scoring(1.0)  # That of the call which made the pages.

    def attend(self, scoring: Scoring, counts: list[int], queries: torch.Tensor, *new: torch.Tensor) -> Any:
        """`new` is the keys and values to append first, or nothing."""
        if self.pages is None:
            self.pages, self.scoring = self._new_pages(scoring, len(counts), new[0]), scoring
        if (scoring.window, scoring.soft_cap) != (self.scoring.window, self.scoring.soft_cap):
            raise UnsupportedError("a halfbyte Cache needs one window and one soft cap for a layer's keys")
        if scoring.scale != self.scoring.scale:
            queries = queries * (scoring.scale / self.scoring.scale)
        given = None if queries.ndim == 4 else counts
        if not new:
            return self.pages.attend(queries, given)
        return self.pages.append_and_attend(queries, new[0], new[1], given)

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """The pages wait for attention, which knows the scoring."""
        self.is_initialized = True

    def update(self, key_states: Any, value_states: Any, *others: Any, **options: Any) -> Any:
        self.lazy_initialization(key_states, value_states)
        return key_states, value_states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.columns + query_length, 0

    def get_seq_length(self) -> int:
        return self.columns

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        self.pages, self.columns, self.is_initialized = None, 0, False

    def _new_pages(self, scoring: Scoring, sequences: int, keys: torch.Tensor) -> KvCache:
        key_bits, value_bits = (bits or 8 * keys.element_size() for bits in self._bits)
        return KvCache(
            sequences,
            keys.shape[-2],
            keys.shape[-1],
            key_bits=key_bits,
            value_bits=value_bits,
            dtype=keys.dtype,
            device=keys.device,
            rope_frequencies=self._frequencies,
            **vars(scoring),
        )


def layer_types(config: Any) -> list[str]:
    count = config.num_hidden_layers
    return list(getattr(config, "layer_types", None) or ["full_attention"] * count)[:count]


def new_layers(
    config: Any, bits: tuple[int | None, int | None], frequencies: dict[int, list[float]]
) -> list[Any]:
    kinds = layer_types(config)
    stock = transformers.DynamicCache(config=config).layers if RECURRENT in kinds else []
    return [
        stock[index] if kind == RECURRENT else PagedLayer(bits, frequencies.get(index))
        for index, kind in enumerate(kinds)
    ]


def recorded_columns(layer: Any) -> int:
    """How far a recurrent layer can go back. It keeps earlier states only when `generate` asks it to."""
    return min(map(len, layer.recurrent_states_history.values())) if layer.record_past else 0
