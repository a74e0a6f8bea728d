"""A quantized key/value cache, and attention over it."""

import math
import numbers
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from halfbyte import _arrays, _core
from halfbyte._arguments import as_list, float_type, positive_float32, real_numbers, whole_number
from halfbyte._calls import Call
from halfbyte._devices import resolve_device
from halfbyte._errors import ArgumentError

_Array = TypeVar("_Array")


class KvCache:
    """The keys and values of one attention layer, for several sequences of uneven lengths.

    Queries, keys and values are [sequences, tokens, heads, head_size]. Or they are [tokens, heads,
    head_size], one sequence after another, and `counts` says how many tokens each has; by default all have
    the same number.

    For PyTorch or CuPy arrays on a GPU the work is queued on `stream`, by default that library's current one.
    A call that raises leaves every sequence as it was.
    """

    def __init__(
        self,
        sequences: int,
        kv_heads: int,
        head_size: int,
        *,
        key_bits: int = 8,
        value_bits: int = 8,
        dtype: object = "float16",
        device: object = "cpu",
        rope_frequencies: object = None,
        max_bytes: int | None = None,
        batch_invariant: bool = False,
        scale: float | None = None,
        window: int | None = None,
        soft_cap: float | None = None,
        sinks: object = None,
    ) -> None:
        """Makes an empty cache.

        Args:
            key_bits, value_bits: 4 or 8; or the size of `dtype`, which leaves them unquantized.
            dtype: Of queries, keys and values: float16 or bfloat16, and on the CPU also float32.
            device: "cpu", "cuda", "cuda:N" or "auto".
            rope_frequencies: Up to `head_size // 2` numbers, one for each pair of the first channels. The
                cache then rotates queries and keys itself, which also lets it keep large key channels exact
                however fast they turn.
            max_bytes: A limit on the memory of the pages.
            batch_invariant: Makes a token's output independent of the other sequences and of how its own was
                cut into calls.
            scale: Multiplies the scores; by default 1 / sqrt(head_size).
            window: A query sees itself and the `window - 1` tokens before it. Each append gives back the
                pages that none of its tokens sees.
            soft_cap: Each scaled score s becomes `soft_cap * tanh(s / soft_cap)`.
            sinks: For each query head, a further score in its softmax, which is not scaled and has no value.
        """
        self._device = resolve_device(device)
        self._dtype = float_type(dtype)
        self._heads = whole_number("kv_heads", kv_heads, 1), whole_number("head_size", head_size, 1)
        self._bits = whole_number("key_bits", key_bits, 0), whole_number("value_bits", value_bits, 0)
        self._cache = _core.KvCache(
            self._device,
            whole_number("sequences", sequences, 1),
            *self._heads,
            self._dtype,
            *self._bits,
            _one_for_each("pair of channels", "rope_frequencies", rope_frequencies),
            0 if max_bytes is None else whole_number("max_bytes", max_bytes, 1, 2**63 - 1),
            bool(batch_invariant),
            0 if scale is None else positive_float32("scale", scale),
            0 if window is None else whole_number("window", window, 1),
            0 if soft_cap is None else positive_float32("soft_cap", soft_cap),
            _one_for_each("query head", "sinks", sinks),
        )
        self._library: _arrays.Library | None = None  # The one that last passed GPU arrays.

    def append(self, keys: _Array, values: _Array, counts: object = None, *, stream: object = None) -> None:
        """Stores new tokens at the end of each sequence."""
        self._call({"keys": keys, "values": values}, counts, stream)

    def attend(self, queries: _Array, counts: object = None, *, stream: object = None) -> _Array:
        """Causal attention for queries at each sequence's last positions. The result is like `queries`."""
        return cast(_Array, self._call({"queries": queries}, counts, stream)[0])

    def append_and_attend(
        self, queries: _Array, keys: _Array, values: _Array, counts: object = None, *, stream: object = None
    ) -> _Array:
        """`append` and then `attend`, in one step."""
        return cast(
            _Array, self._call({"queries": queries, "keys": keys, "values": values}, counts, stream)[0]
        )

    def select(self, indices: object) -> None:
        """Sequence i becomes what sequence `indices[i]` was. This drops, reorders and repeats sequences."""
        self._cache.select(_whole_numbers("indices", indices))

    def crop(self, lengths: object) -> None:
        """Keeps at most the first `lengths` tokens: one number for all sequences, or one for each."""
        if isinstance(lengths, numbers.Number):
            lengths = [lengths] * len(self._cache.lengths)
        self._cache.crop(_whole_numbers("lengths", lengths))

    def reserve(self, length: int, *, stream: object = None) -> None:
        """Makes room for every sequence to have `length` tokens, so that no call up to there allocates."""
        self._cache.reserve(whole_number("length", length, 0), self._stream(stream))

    def advance(self, tokens: int = 1, *, stream: object = None) -> None:
        """Lengthens every sequence by `tokens` positions, for the replay of a captured call to fill."""
        self._cache.advance(whole_number("tokens", tokens, 1), self._stream(stream))

    def dequantize(
        self, sequence: int, *, stream: object = None
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """One sequence's stored keys (rotated) and values, as float32 [length, kv_heads, head_size].

        Pages that a window has given back are zeros.
        """
        lengths = self._cache.lengths
        sequence = whole_number("sequence", sequence, 0, len(lengths) - 1)
        length = lengths[sequence]
        keys, values = np.empty((2, length, math.prod(self._heads)), np.float32)
        self._cache.dequantize(sequence, keys, values, self._stream(stream))
        return keys.reshape(length, *self._heads), values.reshape(length, *self._heads)

    @property
    def lengths(self) -> list[int]:
        """The number of tokens in each sequence."""
        return self._cache.lengths

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return str(self._device)

    @property
    def nbytes(self) -> int:
        """The memory that the cache holds on its device, unused pages included."""
        return self._cache.bytes

    def __repr__(self) -> str:
        return (
            f"KvCache(sequences={len(self.lengths)}, kv_heads={self._heads[0]}, head_size={self._heads[1]}, "
            f"key_bits={self._bits[0]}, value_bits={self._bits[1]}, dtype={self._dtype.name!r}, "
            f"device={self.device!r})"
        )

    def _stream(self, stream: object) -> int:
        if stream is not None:
            return _arrays.stream_handle(stream)
        return self._library.current_stream(self._device.index) if self._library else 0

    def _call(self, arrays: dict[str, Any], counts: object, stream: object) -> list[Any]:
        sizes = None if counts is None else _whole_numbers("counts", counts)
        with Call(next(iter(arrays.values())), stream) as call:
            if not call.queued:
                call.stream = self._stream(stream)
            elif self._device.is_cuda:
                self._library = call.library
            return self._cache.run(call, arrays, sizes)


def _whole_numbers(name: str, values: object) -> list[int]:
    return [whole_number(name, value, 0) for value in as_list(name, values, "a list of whole numbers")]


def _one_for_each(part: str, name: str, values: object) -> list[float]:
    if values is None:
        return []
    if not (found := real_numbers(name, values)):
        raise ArgumentError(f"{name}: expected a number for each {part}, found none")
    return found
