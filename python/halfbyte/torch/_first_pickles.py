"""Migrates the layers that the first release pickled.

Their parsed configs name modules of `halfbyte.formats`, and hold compiled regular expressions where a method
now has `Patterns`. A pickle names its layer's class before those, and so has imported this module by then.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from halfbyte._formats import autoround, awq, compressed, gptq, nunchaku, settings
from halfbyte._formats.patterns import Patterns

State = dict[str, Any]


def _gptq(state: State) -> State:
    overrides: State = {}
    for pattern, scheme in state["_overrides"]:
        overrides.setdefault(pattern.pattern, scheme)
    dense = {pattern.pattern for pattern in state["_dense"]}
    return {"_overrides": overrides, "_dense": dense, "_patterns": Patterns("dynamic", [*overrides, *dense])}


def _compressed(state: State) -> State:
    return {"_patterns": Patterns("targets or ignore", sorted(entry[3:] for entry in state["_patterns"]))}


def _autoround(state: State) -> State:
    schemes = {pattern.pattern: scheme for pattern, scheme in state["_by_pattern"]}
    return {"_by_pattern": schemes, "_patterns": Patterns("extra_config", schemes, "search")}


def _migrating(method: type, changes: Callable[[State], State]) -> type:
    """A class whose objects become those of `method` as they are unpickled."""

    def set_state(self: Any, state: State) -> None:
        self.__class__ = method
        vars(self).update(state | changes(state))

    return type(method.__name__, (method,), {"__setstate__": set_state})


def _stand_in(module: ModuleType, **changes: Callable[[State], State]) -> None:
    first = ModuleType(module.__name__.replace("._formats", ".formats"))
    vars(first).update({name: value for name, value in vars(module).items() if isinstance(value, type)})
    vars(first).update({name: _migrating(vars(module)[name], change) for name, change in changes.items()})
    sys.modules[first.__name__] = first


_stand_in(autoround, AutoRound=_autoround)
_stand_in(awq, Awq=lambda state: {"_has_patterns": True})
_stand_in(compressed, CompressedTensors=_compressed)
_stand_in(gptq, Gptq=_gptq)
_stand_in(nunchaku)
_stand_in(settings)
