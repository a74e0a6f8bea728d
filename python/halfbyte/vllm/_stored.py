"""What a checkpoint's headers and configs say about the modules that vLLM asks for by its own names."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from halfbyte._errors import ArgumentError, UnsupportedError
from halfbyte._formats import Weights, read_json
from halfbyte._formats.config import find_sources, parse_method, refuse_features_elsewhere
from halfbyte._formats.files import naming
from halfbyte._formats.loose import loose_layer
from halfbyte._formats.settings import Settings
from halfbyte._formats.tensors import dtype_of_code
from halfbyte.torch._linear import tensor_names
from halfbyte.torch._module import Tensors

_DENSE_TYPES = ("float16", "bfloat16", "float32", "float64")
_CACHE_SCALES = {"k_scale", "v_scale", "kv_scale"}


@dataclass
class Module:
    """`name` is the checkpoint's own, which the config's rules speak of. `members` has its tensors' types."""

    name: str
    members: dict[str, str] = field(default_factory=dict)

    @property
    def quantized(self) -> bool:
        return any(dtype not in _DENSE_TYPES for dtype in self.members.values())


class StoredModel:
    """`folder` need only hold the configs. `codes` has each tensor's type as safetensors spells it."""

    def __init__(self, folder: Path, codes: Mapping[str, str]) -> None:
        config = read_json(folder / "config.json")
        sources = find_sources(folder, config)
        if not sources:
            raise ArgumentError(
                f"{folder}: expected a quantized checkpoint, found a dense one; `halfbyte quantize` makes one"
            )
        with naming(folder / " and ".join(sources)):
            self.method = parse_method(Settings(sources))
        refuse_features_elsewhere(folder, config)
        self._warned: set[str] = set()

        self._modules: dict[str, Module] = {}
        for tensor, code in codes.items():
            name, _, member = tensor.rpartition(".")
            self._modules.setdefault(name, Module(name)).members[member] = dtype_of_code(code)
        for module in self._modules.values():
            if module.members.keys() == {"scales"}:
                raise UnsupportedError(f"{module.name}.scales: AWQ activation scales are not supported")
        self.has_cache_scales = any(_CACHE_SCALES & each.members.keys() for each in self._modules.values())

    def rename(self, new_name: Callable[[str], str | None]) -> None:
        """Makes each module known by another name too. `new_name` takes a tensor's name."""
        for name, module in list(self._modules.items()):
            member = next((each for each in module.members if each != "bias"), "bias")
            if renamed := new_name(f"{name}.{member}"):
                self._modules[renamed.rpartition(".")[0]] = module

    def module(self, name: str) -> Module:
        """One that the headers lack has no members."""
        return self._modules.get(name) or Module(name)

    def parts(self, name: str, fused: Mapping[str, list[str]]) -> list[Module]:
        """The modules that vLLM makes one layer of. `fused` has such layers' parts by their last names."""
        parent, dot, last = name.rpartition(".")
        if name in self._modules or last not in fused:
            return [self.module(name)]
        return [self.module(parent + dot + part) for part in fused[last]]

    def within(self, name: str) -> list[Module]:
        return [module for key, module in self._modules.items() if key == name or key.startswith(f"{name}.")]

    def member_types(self, modules: Iterable[Module], usual: torch.dtype) -> dict[str, torch.dtype]:
        """Of every tensor that these modules have or could have."""
        types = dict.fromkeys(("qweight", "weight_packed", "weight"), usual)
        for module in modules:
            if not module.members:
                types = dict.fromkeys(tensor_names(self.method, module.name), usual) | types
            types |= {member: getattr(torch, dtype, usual) for member, dtype in module.members.items()}
        return types

    def read(self, name: str, tensors: Tensors) -> Weights:
        layer = loose_layer(tensors, self.method, name)
        return replace(layer, warned=self._warned, members=list(tensors)).weights()
