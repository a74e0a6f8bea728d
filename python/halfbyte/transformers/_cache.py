"""halfbyte's KV cache behind the `Cache` interface of Transformers."""

from typing import Any, Literal

import torch
import transformers

from halfbyte._arguments import whole_number
from halfbyte._errors import ArgumentError, UnsupportedError
from halfbyte._kv_cache import KvCache
from halfbyte.transformers._attention import Step, running_step
from halfbyte.transformers._probe import prepare, warn_of_rotated_keys


class _Layer(transformers.CacheLayerMixin):
    """Transformers counts columns of the batch, padding included. `pages` holds only the real tokens."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, bits: tuple[int | None, int | None], frequencies: list[float] | None) -> None:
        super().__init__()
        self._bits, self._frequencies = bits, frequencies
        self.pages: KvCache | None = None
        self.columns = 0

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        sequences, heads, _, head_size = key_states.shape
        key_bits, value_bits = (bits or 8 * key_states.element_size() for bits in self._bits)
        self.pages = KvCache(
            sequences,
            heads,
            head_size,
            key_bits=key_bits,
            value_bits=value_bits,
            dtype=key_states.dtype,
            device=key_states.device,
            rope_frequencies=self._frequencies,
        )
        self.is_initialized = True

    def update(self, key_states: Any, value_states: Any, *others: Any, **options: Any) -> Any:
        if not self.is_initialized:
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


class Cache(transformers.Cache):
    """Keys and values in 8 or 4 bits, for `generate` or a forward pass of one model.

    Making the first one switches the model to the attention function "halfbyte", which is "sdpa" whenever it
    is given another cache. A call that raises leaves the cache as it was.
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
        self._decoder, rotations = prepare(model)
        if key_bits == "auto":
            key_bits = None if rotations.by_model else 8
        if rotations.by_model and key_bits:
            warn_of_rotated_keys(model)
        super().__init__(layers=[_Layer((key_bits, value_bits), turns) for turns in rotations.frequencies])
        self._rotates = any(rotations.frequencies)
        self._quantizes_keys = key_bits is not None
        self._real = torch.ones(0, 0, dtype=torch.bool, device="cpu")  # [sequences, columns]
        self._starts: torch.Tensor | None = None  # Each sequence's first position, if they have to count up.
        self._unfinished = False  # Some layers may hold the tokens of a pass that failed.

    @property
    def nbytes(self) -> int:
        """The memory that the cache holds on its devices."""
        return sum(layer.pages.nbytes for layer in self.layers if layer.pages)

    @property
    def batch_size(self) -> int:
        return len(self._real) or -1

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *others: Any, **options: Any) -> Any:
        step = running_step()
        if step is None or step.cache is not self:
            raise ArgumentError("cache: expected one that was made for this model, found another's")
        step.offer(layer_idx, key_states, value_states)
        return self.layers[layer_idx].update(key_states, value_states)

    def crop(self, tokens_to_remove: int) -> None:
        """Takes back the last `-tokens_to_remove` columns."""
        columns = self._real.shape[1]
        if whole_number("tokens_to_remove", int(tokens_to_remove), -columns, 0):
            self._keep(self._real[:, : columns + int(tokens_to_remove)])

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
            for layer in self.layers:
                layer.pages.select(chosen)
            self._real = self._real[chosen]
            self._starts = None if self._starts is None else self._starts[chosen]

    def __reduce__(self) -> Any:
        raise UnsupportedError("a halfbyte Cache cannot be copied; crop it to use a prefix again")

    def _halfbyte_step(self, decoder: Any) -> Step | None:
        if decoder is not self._decoder:
            return None
        if self._unfinished:
            self._keep(self._real)
        self._unfinished = True
        return _Step(self)

    def _keep(self, real: torch.Tensor) -> None:
        """Cuts every layer back to these columns."""
        self._real = real if real.numel() else real[:0, :0]
        lengths = real.sum(dim=1).tolist()
        for layer in self.layers:
            if real.numel():
                layer.pages.crop(lengths)
                layer.columns = real.shape[1]
            else:
                layer.reset()


class _Step(Step):
    cache: Cache

    def __init__(self, cache: Cache) -> None:
        super().__init__(cache)
        self._starts = cache._starts
        self._real: torch.Tensor = cache._real  # With this step's columns, once they are known.
        self._counts: list[int] | None = None  # Of each sequence's new tokens, if any is padding.
        self._places: tuple[torch.Tensor, ...] = ()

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
        new = self._real[:, -tokens:]
        if not new.all():
            self._counts, self._places = new.sum(dim=1).tolist(), new.nonzero(as_tuple=True)

    def model_positions(self, positions: torch.Tensor) -> torch.Tensor:
        """The cache turns a token by its number in its sequence, and rotations add up."""
        if not self.cache._rotates:
            return positions
        tokens = positions.shape[1]
        real = self._real[:, -tokens:]
        counts = self._real[:, :-tokens].sum(dim=1, keepdim=True) + real.cumsum(dim=1) - 1
        rest = (positions.cpu() - counts) * real
        if self.cache._quantizes_keys:
            self._check_steady(rest, real)
        return rest.to(positions.device) if rest.any() else torch.zeros_like(positions)

    def _check_steady(self, rest: torch.Tensor, real: torch.Tensor) -> None:
        """Large key channels keep their accuracy only if the model turns all of a sequence's keys alike."""
        starts = rest.gather(1, real.int().argmax(dim=1, keepdim=True))
        if self._starts is not None and self.cache._real.numel():
            starts = torch.where(self.cache._real.any(dim=1, keepdim=True), self._starts, starts)
        if ((rest != starts) & real).any():
            raise UnsupportedError(
                "position_ids: quantized keys need positions that rise by 1 with each token that is not "
                "padding; key_bits=None takes any"
            )
        self._starts = starts

    def attend(
        self, layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, window: int | None
    ) -> torch.Tensor:
        if window is not None and self._real.shape[1] > window:
            raise UnsupportedError(
                f"a halfbyte Cache has no sliding window, which begins after {window} tokens"
            )
        pages = self.cache.layers[layer].pages
        if self._counts is None:
            return pages.append_and_attend(queries, keys, values)
        self._places = places = tuple(place.to(queries.device) for place in self._places)
        out = queries.new_zeros(queries.shape)
        out[places] = pages.append_and_attend(queries[places], keys[places], values[places], self._counts)
        return out

    def commit(self) -> None:
        self.cache._real, self.cache._unfinished = self._real, False
        self.cache._starts = self._starts
        for layer in self.cache.layers:
            layer.columns = self._real.shape[1]
