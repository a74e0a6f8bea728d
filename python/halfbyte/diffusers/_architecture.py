"""What the loader needs to know of a model that Nunchaku writes single files for."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from halfbyte._errors import CheckpointError, UnsupportedError
from halfbyte.diffusers._layers import Layer
from halfbyte.diffusers._stages import HEAD_SIZE
from halfbyte.diffusers._transformer import SvdqTransformer

Config = Mapping[str, Any]

_LARGEST_SIZE = 1 << 14


@dataclass(frozen=True)
class Architecture:
    title: str
    class_names: tuple[str, ...]
    """Nunchaku's and diffusers'."""

    block_lists: Mapping[str, str]
    """For each key of the config that counts blocks, the prefix of their names."""

    check_config: Callable[[Config], dict[str, Any]]
    """Gives the config with its defaults, if the blocks can run it."""

    layers: Callable[[Config], Iterable[Layer]]
    skeleton: Callable[[Config], SvdqTransformer]
    """The model with its parameters on the meta device, under the file's names."""

    unread: tuple[str, ...] = ()
    """The last names of the file's layers that only repeat the weights of others."""


def with_sizes(config: Config, defaults: Mapping[str, int]) -> dict[str, Any]:
    """A config may leave out the sizes that have the published model's values."""
    config = {**defaults, **config}
    sizes = {key: config[key] for key in defaults} | {"out_channels": config.get("out_channels") or 1}
    for key, size in sizes.items():
        lowest = 0 if key.endswith("layers") else 1
        if type(size) is not int or not lowest <= size <= _LARGEST_SIZE:
            raise CheckpointError(f"config: {key}: expected {lowest} to {_LARGEST_SIZE}, found {size!r}")
    return config


def check_head_size(config: Config, size: int) -> None:
    if config["attention_head_dim"] != size:
        raise UnsupportedError(f"heads of {config['attention_head_dim']} are not supported, only of {size}")


def with_rotated_heads(config: Config) -> dict[str, Any]:
    """For a model whose QKV layers end with `RotatedHeads`."""
    check_head_size(config, HEAD_SIZE)
    axes = config.get("axes_dims_rope", [16, 56, 56])
    even = isinstance(axes, list | tuple) and all(type(a) is int and a > 0 and a % 2 == 0 for a in axes)
    if not even or sum(axes) != HEAD_SIZE:
        raise CheckpointError(f"config: axes_dims_rope: expected even parts of {HEAD_SIZE}, found {axes!r}")
    return {**config, "axes_dims_rope": axes}
