"""A config's regular expressions, matched against module names within a time limit."""

import math
import re
import time
from collections.abc import Iterable
from typing import Literal

import regex

from halfbyte._errors import CheckpointError
from halfbyte._formats.settings import brief, compile_pattern

LIMIT_SECONDS = 2.0
SECONDS_PER_NAME = 0.005
MAX_LENGTH = 200_000

_WHOLE_NAME = re.compile(r"(\^?)((?:\w|\\\.)+)\$")
_PART_OF_NAME = re.compile(r"\.\*((?:\w|\\\.)+)\.\*")


class Patterns:
    """All the patterns of one config, which share the limit. Errors name them as `key`.

    The time is the calling thread's own processor time, so a busy machine does not use it up.
    """

    def __init__(
        self, key: str, patterns: Iterable[str], mode: Literal["match", "search", "fullmatch"] = "match"
    ) -> None:
        self._key, self._mode = key, mode
        deadline = time.thread_time() + LIMIT_SECONDS
        self._positions = {pattern: i for i, pattern in enumerate(dict.fromkeys(patterns))}
        self._matches: dict[str, list[str]] = {}

        # A mixture of experts can have a rule for each of its many thousand modules. GPTQModel
        # and AutoRound write those in two plain forms, which are not worth compiling.
        self._by_name: dict[str, list[str]] = {}
        self._by_part: dict[str, list[str]] = {}
        self._compiled: dict[str, regex.Pattern[str]] = {}
        for pattern in self._positions:
            whole = _WHOLE_NAME.fullmatch(pattern)
            if whole and (whole[1] or mode != "search"):
                self._by_name.setdefault(whole[2].replace("\\", ""), []).append(pattern)
            elif part := _PART_OF_NAME.fullmatch(pattern):
                self._by_part.setdefault(part[1].replace("\\", ""), []).append(pattern)
            else:
                self._compiled[pattern] = self._compile(pattern)
            self._time_left(deadline, pattern)
        self._part_lengths = set(map(len, self._by_part))
        self._seconds_left = deadline - time.thread_time()

    def matching(self, name: str) -> list[str]:
        """The patterns that `name` matches, in the order given."""
        if name not in self._matches:
            found = self._by_name.get(name, []) + self._run(name)
            self._matches[name] = sorted(found, key=self._positions.__getitem__)
        return self._matches[name]

    def _run(self, name: str) -> list[str]:
        deadline = time.thread_time() + min(LIMIT_SECONDS, self._seconds_left + SECONDS_PER_NAME)
        parts = (name[i : i + length] for length in self._part_lengths for i in range(len(name) - length + 1))
        found = [pattern for part in self._by_part.keys() & parts for pattern in self._by_part[part]]
        left = self._time_left(deadline, name)
        for pattern, compiled in self._compiled.items():
            try:
                if getattr(compiled, self._mode)(name, timeout=left):
                    found.append(pattern)
            except (TimeoutError, MemoryError):
                raise self._too_slow(pattern) from None
            left = self._time_left(deadline, pattern)
        self._seconds_left = left
        return found

    def _time_left(self, deadline: float, place: str) -> float:
        if (left := deadline - time.thread_time()) <= 0:
            raise self._too_slow(place)
        return left

    def _compile(self, pattern: str) -> regex.Pattern[str]:
        if _unrolled_length(pattern) > MAX_LENGTH:
            raise CheckpointError(
                f"{self._key}: {brief(pattern)} is longer than the limit of {MAX_LENGTH} characters, "
                "counting its repeats"
            )
        # Writers match with `re`, so its syntax is the one that counts. Only `regex` has timeouts.
        compile_pattern(self._key, pattern)
        if re.search(r"\(\?[a-zL]*x", pattern):  # It would hide repeats from the count above.
            raise CheckpointError(f"{self._key}: {brief(pattern)}: expected no verbose flag, found (?x)")
        try:
            return regex.compile(pattern, regex.VERSION0, cache_pattern=False)
        except (regex.error, RecursionError) as error:
            raise CheckpointError(f"{self._key}: {brief(pattern)} cannot be compiled: {error}") from None

    def _too_slow(self, place: str) -> CheckpointError:
        return CheckpointError(
            f"{self._key}: the regular expressions passed their time limit of {LIMIT_SECONDS:g} s "
            f"at {brief(place)}"
        )


def _unrolled_length(pattern: str) -> float:
    """An upper bound. `regex` copies what must be repeated while it compiles, which no timeout stops."""
    counts = (float(count) + 1 for count in re.findall(r"\{([0-9]+)", pattern))
    return math.prod([len(pattern), *counts, *[2.0] * pattern.count(")+")])
