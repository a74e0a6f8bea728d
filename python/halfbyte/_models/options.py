"""The options of `load` that every model family takes."""

from collections.abc import Callable

from halfbyte import _core
from halfbyte._arguments import BITS, choice, float_type
from halfbyte._devices import resolve_activations, resolve_device

Progress = Callable[[int, int], None]


def model_options(
    device: object,
    dtype: object,
    weights: str | None,
    kv_cache: str | None,
    activations: str,
    head: str | None = None,
    state_dtype: object = None,
) -> _core.ModelOptions:
    options = _core.ModelOptions()
    options.weight_bits = choice("weights", weights, BITS)
    options.head_bits = choice("head", head, BITS)
    options.kv_cache_bits = choice("kv_cache", kv_cache, BITS)
    options.device = resolve_device(device)
    options.activations = resolve_activations(activations)
    options.dtype = None if dtype is None else float_type(dtype)
    options.state_dtype = None if state_dtype is None else float_type(state_dtype, name="state_dtype")
    return options
