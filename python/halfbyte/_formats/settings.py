"""Typed values from configs that spell them in many ways."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from halfbyte._errors import CheckpointError

T = TypeVar("T")


class Settings:
    """One config, which may be spread over several sources, such as config.json and a side file.

    Each getter takes all the names of a key and returns None if it is absent or null. Where sources or names
    give different numbers or words that is an error; for other values the first wins.
    """

    def __init__(self, sources: Mapping[str, object]) -> None:
        self._sources: dict[str, Mapping[str, Any]] = {}
        for name, values in sources.items():
            if not isinstance(values, Mapping):
                raise CheckpointError(f"{name}: expected an object, found {brief(values)}")
            self._sources[name] = {str(key).strip().lower(): value for key, value in values.items()}

    def __contains__(self, key: str) -> bool:
        return any(values.get(key) is not None for values in self._sources.values())

    def enabled(self) -> list[tuple[str, Any]]:
        """The entries of every source that are not null, false or empty."""
        return [
            (key, value)
            for values in self._sources.values()
            for key, value in values.items()
            if value and not (isinstance(value, str) and value.strip().lower() in ("false", "none", "0"))
        ]

    def raw(self, key: str) -> Any:
        return self._get((key,), lambda value: value, "anything", agree=False)

    def integer(self, *keys: str) -> int | None:
        return self._get(keys, _integer, "an integer", agree=True)

    def word(self, *keys: str) -> str | None:
        """In lower case, and without a prefix as in "torch.int32" or "AWQLinearVersion.GEMM"."""
        return self._get(keys, _word, "a name", agree=True)

    def flag(self, key: str) -> bool | None:
        return self._get((key,), _flag, "true or false", agree=False)

    def names(self, key: str) -> list[str]:
        """A list of strings, also from a single string or a list of lists."""
        return self._get((key,), _names, "a list of names", agree=False) or []

    def table(self, key: str) -> Mapping[str, Any]:
        """An object whose keys are data, so they keep their case and order."""
        return self._get((key,), _table, "an object", agree=False) or {}

    def section(self, key: str) -> "Settings":
        return Settings({key: self.table(key)})

    def _get(
        self, keys: tuple[str, ...], convert: Callable[[Any], T | None], wanted: str, agree: bool
    ) -> T | None:
        found: list[tuple[str, T]] = []
        for source, values in self._sources.items():
            for key in keys:
                if values.get(key) is None:
                    continue
                value = convert(values[key])
                if value is None:
                    raise CheckpointError(f"{key}: expected {wanted}, found {brief(values[key])}")
                found.append((f"{key} is {brief(values[key])} in {source}", value))
                if agree and value != found[0][1]:
                    raise CheckpointError(f"{found[0][0]}, but {found[-1][0]}")
        return found[0][1] if found else None


def compile_pattern(key: str, pattern: str) -> re.Pattern[str]:
    """Checks the syntax. Matching a config's pattern is for `Patterns`, which has a time limit."""
    try:
        return re.compile(pattern)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise CheckpointError(f"{key}: {brief(pattern)} is not a regular expression: {error}") from None


def first(*values: T | None, default: T) -> T:
    """The first value that is not None."""
    return next((value for value in values if value is not None), default)


def brief(value: object) -> str:
    text = " ".join(repr(value).split())
    return text if len(text) <= 60 else f"{text[:57]}..."


def _integer(value: object) -> int | None:
    match = re.fullmatch(r"(-?[0-9]{1,9})(\.0*)?", str(value).strip())
    return int(match[1]) if match else None


def _word(value: object) -> str | None:
    if isinstance(value, str) and (word := value.strip()).isprintable():
        return re.sub(r"^[a-z_]+\.(?=[a-z])", "", word.lower())
    return None


def _flag(value: object) -> bool | None:
    return {"true": True, "1": True, "false": False, "0": False}.get(str(value).strip().lower())


def _names(value: object) -> list[str] | None:
    items = value if isinstance(value, list | tuple) else [value]
    names: list[Any] = [
        name for item in items for name in (item if isinstance(item, list | tuple) else [item])
    ]
    return names if all(isinstance(name, str) for name in names) else None


def _table(value: object) -> Mapping[str, Any] | None:
    return value if isinstance(value, Mapping) else None
