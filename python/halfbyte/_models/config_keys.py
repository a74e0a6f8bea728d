"""Typed access to a `config.json`."""

from collections.abc import Mapping
from typing import Any

from halfbyte._errors import CheckpointError
from halfbyte._text.library import config_class


class Keys:
    """A JSON object. Null counts as absent."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.given = values
        self.values = {key: value for key, value in values.items() if value is not None}

    def default(self, key: str) -> Any:
        """What Transformers gives this `model_type`. Importing it takes seconds."""
        return getattr(config_class(self.word("model_type")), key, None)

    def with_defaults(self, *keys: str) -> "Keys":
        """Fills in those that are left out. One that is null stays so."""
        return Keys({**{key: self.default(key) for key in keys if key not in self.given}, **self.given})

    def _get(self, key: str, default: object, types: tuple[type, ...], expected: str) -> Any:
        value = self.values.get(key, default)
        if type(value) not in types:
            found = "nothing" if value is None else repr(value)
            raise CheckpointError(f"{key}: expected {expected}, found {found}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default, (int, float), "a number")
        if not 0 < value < 1e38:
            raise CheckpointError(f"{key}: expected a positive number, found {value}")
        return float(value)

    def size(self, key: str, default: int | None = None) -> int:
        value = self._get(key, default, (int, float), "a whole number")
        if not 0 < value < 2**31 or value != int(value):
            raise CheckpointError(f"{key}: expected a whole number from 1 to {2**31 - 1}, found {value}")
        return int(value)

    def flag(self, key: str) -> bool:
        return bool(self._get(key, False, (bool,), "true or false"))

    def word(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, (str,), "a name")).lower()

    def names(self, key: str) -> list[str]:
        return [str(name) for name in self._get(key, [], (list,), "a list")]

    def integers(self, key: str) -> list[int]:
        values = self._get(key, [], (list,), "a list")
        if not all(type(value) is int for value in values):
            raise CheckpointError(f"{key}: expected a list of whole numbers, found {values!r:.80}")
        return list(values)

    def numbers(self, key: str) -> list[float]:
        return [Keys({key: value}).number(key) for value in self._get(key, None, (list,), "a list")]

    def table(self, key: str) -> "Keys":
        return Keys(self._get(key, {}, (dict,), "an object"))
