"""Check and time the kernels on random weights, against their peers and the limit."""

import argparse
import time
from pathlib import Path

from rich.console import Console

from halfbyte._devices import resolve_device
from halfbyte._errors import ArgumentError
from halfbyte.bench import _cases, _chart, _report, _runner, _tables
from halfbyte.bench._own import Target
from halfbyte.bench._peers import PEERS

_TIME_LIMITS = {"cuda": 15.0, "cpu": 300.0}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="a case's name, or the start of several (default: all)")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")
    add("--list", action="store_true", help="print the names of the cases and stop")
    add("--quick", action="store_true", help="two cases and no peers")
    add("--sweep", action="store_true", help="also check and time every kernel that can run each product")
    add("--kernel", metavar="NAME", help="run this kernel instead of the automatic choice")
    add(
        "--peers",
        metavar="NAMES",
        help=f"none, or some of {','.join(PEERS)} (default: all, but none with --quick or --sweep)",
    )
    add("--json", type=Path, metavar="FILE", help="save the results, after every case")
    add("--plot", type=Path, metavar="FILE", help="draw time against rows (.png, .svg or .pdf)")
    add("--load", type=Path, metavar="FILE", help="show or plot saved results instead of measuring")
    add("--commit", help="the commit to record (default: that of the checkout)")
    limits = "{cuda:g} on a GPU, {cpu:g} on a CPU".format(**_TIME_LIMITS)
    add("--time-limit", type=float, metavar="SECONDS", help=f"for one measurement (default: {limits})")


def run(options: argparse.Namespace) -> int:
    """The exit status: 1 if a case, a kernel or a peer failed."""
    if options.plot:
        _chart.check_plot(options.plot)
    if options.load:
        if options.cases or options.json or options.quick or options.sweep or options.kernel:
            raise ArgumentError("--load measures nothing, so it takes no cases and no options of a run")
        results = _report.load(options.load)
    else:
        device = resolve_device(options.device)
        kind = "cuda" if device.is_cuda else "cpu"
        chosen = _cases.select(kind, options.cases or (_cases.QUICK[kind] if options.quick else ()))
        if options.list:
            print(*(case.name for case in chosen), sep="\n")
            return 0
        results = _measure(chosen, _settings(options, str(device), kind), options.commit, options.json)

    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 160  # A file has no width to fold at.
    _tables.show(results, console)
    if options.plot:
        _chart.draw(results, options.plot)
    return int(bool(results["failures"]))


def _settings(options: argparse.Namespace, device: str, kind: str) -> _runner.Settings:
    if options.peers is None:
        peers = () if options.quick or options.sweep else tuple(PEERS)
    else:
        peers = () if options.peers == "none" else tuple(dict.fromkeys(options.peers.split(",")))
        if not set(peers) <= PEERS.keys():
            raise ArgumentError(
                f"--peers: expected none or some of {','.join(PEERS)}, found {options.peers!r}"
            )
    time_limit = _TIME_LIMITS[kind] if options.time_limit is None else options.time_limit
    if not 0 < time_limit <= 86400:
        raise ArgumentError(
            f"--time-limit: expected more than 0 and at most 86400 seconds, found {time_limit:g}"
        )
    return _runner.Settings(Target(device), time_limit, peers, options.kernel, options.sweep)


def _measure(
    chosen: list[_cases.Case], settings: _runner.Settings, commit: str | None, path: Path | None
) -> _report.Record:
    results = _report.new_report(settings.target.device, settings.target.rotation_bytes, commit)
    if settings.kernel:
        results["notes"].append(f"linear cases ran the kernel {settings.kernel}, not the automatic choice")
    if path:
        _report.check_writable(path, _report.RESULTS)
    progress = Console(stderr=True, highlight=False, markup=False)
    start = time.monotonic()

    with progress.status(f"Measuring {len(chosen)} cases") as status:

        def on_result(step: str) -> None:
            results["seconds"] = time.monotonic() - start
            if path:
                _report.save(results, path)
            case = _report.all_cases(results).get(step)
            line = f"{step} {_tables.figure(case.get('value'))} {case['unit']}" if case else step
            if progress.is_terminal:
                status.update(f"Measuring; last: {line}")
            elif case or step in PEERS:
                progress.print(f"[{results['seconds']:3.0f} s] {line}")

        _runner.run(chosen, settings, results, on_result)
    return results
