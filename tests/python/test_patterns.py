"""The time limit on a config's regular expressions."""

import pickle
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from halfbyte import CheckpointError, Linear
from halfbyte._formats import patterns
from halfbyte._formats.patterns import Patterns
from packers import assert_reads, awq, compressed, gptq, random_layer

LAYER = random_layer()
NAME = "model.layers.10.self_attn.q_proj"
ENDLESS = r"(.|\w|[a-z])*(.*)*(.*)*\d\d\d"


@pytest.fixture
def short_limit(monkeypatch):
    monkeypatch.setattr(patterns, "LIMIT_SECONDS", 0.1)


@pytest.mark.parametrize(
    ("packer", "keys"),
    [
        (gptq, {"dynamic": {f"-:{ENDLESS}": {}}}),
        (gptq, {"dynamic": {ENDLESS: {"bits": 8}}}),
        (gptq, {"quant_method": "auto-round", "extra_config": {ENDLESS: {"bits": 8}}}),
        (compressed, {"ignore": [f"re:{ENDLESS}"]}),
    ],
)
def test_backtracking_is_stopped_on_any_thread(short_limit, packer, keys):
    tensors, config = packer(LAYER)
    with ThreadPoolExecutor(1) as pool, pytest.raises(CheckpointError, match=r"time limit of 0\.1 s at"):
        pool.submit(Linear.from_checkpoint, tensors, config | keys, name=NAME).result()


def test_awq_runs_no_pattern():
    tensors, config = awq(LAYER)
    assert_reads(tensors, config | {"modules_to_not_convert": [ENDLESS, "("]}, LAYER.weight(), name=NAME)


def test_all_names_and_patterns_share_the_limit(short_limit, monkeypatch):
    monkeypatch.setattr(patterns, "SECONDS_PER_NAME", 0)
    rules = Patterns("rules", [rf"(.*)(.*)(.*)(.*)\d\d\d\d|{i}" for i in range(20)])
    start = time.thread_time()
    with pytest.raises(CheckpointError, match=r"rules: .* time limit"):
        list(map(rules.matching, (f"{NAME}.{i}" for i in range(9999))))
    assert time.thread_time() - start < 1


def test_compiling_counts(short_limit):
    with pytest.raises(CheckpointError, match="time limit"):
        Patterns("rules", [f"a{{9000}}{i}" for i in range(9999)])


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("a{1000000000}", "longer than the limit"),
        ("((a{999}){999}){999}", "longer than the limit"),
        ("(" * 40 + "a" + ")+" * 40, "longer than the limit"),
        ("(" * 40 + "a" + "){1,}" * 40, "longer than the limit"),
        ("(?x)a{ 1000000000}", "verbose"),
        ("(?R)", "not a regular expression"),
    ],
)
def test_patterns_that_would_fill_the_memory(pattern, message):
    with pytest.raises(CheckpointError, match=message):
        Patterns("rules", [pattern])


@pytest.mark.parametrize("mode", ["match", "search", "fullmatch"])
def test_matches_are_those_of_re(mode):
    given = [r".*\.b", r".*a\.b.*", r"a\.b$", r"^a\.b$", r"a.b$", "b$", r"a\.b", r"\w{1,2}\.", ""]
    rules = pickle.loads(pickle.dumps(Patterns("rules", given, mode)))
    for name in ("a.b", "a.bc", "ca.b", "a_b", "b"):
        assert rules.matching(name) == [pattern for pattern in given if getattr(re, mode)(pattern, name)]


@pytest.mark.parametrize("form", ["{}$", ".*{}.*"])
def test_a_rule_for_each_of_many_experts_is_within_the_limit(monkeypatch, form):
    monkeypatch.setattr(patterns, "SECONDS_PER_NAME", 1e-4)  # Too little to try every rule.
    names = [f"model.layers.{i // 512}.mlp.experts.{i % 512}.up_proj" for i in range(20_000)]
    rules = Patterns("rules", [form.format(re.escape(name)) for name in names])
    assert all(rules.matching(name) == [form.format(re.escape(name))] for name in names)
