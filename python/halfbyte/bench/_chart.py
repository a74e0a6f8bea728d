"""Draws time against the number of rows, for halfbyte, its peers and the limit."""

import importlib.util
from pathlib import Path
from typing import Any

from halfbyte._errors import ArgumentError, UnsupportedError
from halfbyte._output import FileKind
from halfbyte.bench._peers import PEERS
from halfbyte.bench._report import Record, check_writable, replacing

_SUFFIXES = (".png", ".svg", ".pdf")
_LARGEST_BYTES = 10_000_000
_TITLE = "A chart of halfbyte bench"  # In the metadata, which each of the formats stores as plain text.

# Colours that stay apart for colour-blind readers, and markers that do in grey.
_STYLES: dict[str, dict[str, Any]] = {
    "halfbyte": {"color": "#D55E00", "marker": "o", "linewidth": 2.6, "zorder": 3},
    "cublas": {"color": "#009E73", "marker": "s"},
    "torch-int4": {"color": "#CC79A7", "marker": "v"},
    "humming": {"color": "#0072B2", "marker": "D"},
}
_LIMIT_STYLE: dict[str, Any] = {"color": "#444444", "linestyle": "--", "linewidth": 1.2}


def _is_chart(path: Path) -> bool:
    return path.stat().st_size <= _LARGEST_BYTES and _TITLE.encode() in path.read_bytes()


_CHART = FileKind("chart", _is_chart)


def check_plot(path: Path) -> None:
    """Raises, before anything is measured, if the chart cannot be drawn."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ArgumentError(f"--plot: expected a name ending in {', '.join(_SUFFIXES)}, found {path}")
    check_writable(path, _CHART)
    if importlib.util.find_spec("matplotlib") is None:
        raise UnsupportedError("--plot needs matplotlib: pip install 'halfbyte[plot]'")


def limit_us(case: Record, peak_tflops: float | None) -> float:
    """For each product, the longer of reading its weights and of its arithmetic at the measured peak."""
    microseconds = 0.0
    for product in case["products"].values():
        operations = 2 * case["rows"] * product["out_features"] * product["in_features"]
        microseconds += max(
            product["baselines"]["read"], operations / peak_tflops / 1e6 if peak_tflops else 0
        )
    return microseconds


def draw(report: Record, path: Path) -> None:
    """Draws the first family of linear cases in the report: the headline one, if it was run."""
    from matplotlib.figure import Figure

    names = [name for name, case in report["cases"].items() if "products" in case]
    if not names:
        raise ArgumentError("--plot: the results hold no linear case")
    family = names[0].rpartition(".")[0]
    members = [report["cases"][name] for name in names if name.startswith(f"{family}.")]
    cases = {case["rows"]: case for case in members}
    peak = report.get("peak_tflops")
    limits = {rows: limit_us(case, peak) for rows, case in cases.items()}

    figure = Figure(figsize=(11, 4.4), dpi=150, layout="constrained", facecolor="white")
    times, shares = figure.subplots(1, 2)
    for name, style in _STYLES.items():
        line = {
            rows: us
            for rows, case in cases.items()
            if (us := case["value"] if name == "halfbyte" else case["baselines"].get(name))
        }
        if line:
            label = PEERS[name].label if name in PEERS else name
            style = {"markersize": 4.5, "linewidth": 1.5} | style
            times.plot(list(line), list(line.values()), label=label, **style)
            shares.plot(list(line), [limits[rows] / us for rows, us in line.items()], **style)
    limit = f"limit: a streaming read, or {peak:.0f} TFLOP/s" if peak else "limit: a streaming read"
    times.plot(list(limits), list(limits.values()), label=limit, **_LIMIT_STYLE)
    shares.axhline(1, **_LIMIT_STYLE)

    _label_axes(times, shares, list(cases))
    first = next(iter(cases.values()))
    bits = next(iter(first["products"].values()))["bits"]
    figure.suptitle(f"{family}: one block's products with {bits}-bit weights on {report['device']}")
    figure.legend(loc="outside lower center", ncols=len(_STYLES) + 1, frameon=False)
    with replacing(path, _CHART) as draft:
        figure.savefig(draft, format=path.suffix[1:].lower(), metadata={"Title": _TITLE})


def _label_axes(times: Any, shares: Any, sizes: list[int]) -> None:
    from matplotlib.ticker import LogLocator, PercentFormatter, StrMethodFormatter

    times.set(yscale="log", ylabel="µs (lower is better)")
    times.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    times.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    shares.set(ylim=(0, None), ylabel="Share of the limit's speed (higher is better)")
    shares.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in (times, shares):
        axes.set(xscale="log", xlabel="Rows of activations (M)")
        axes.set_xticks(sizes, [str(rows) for rows in sizes])
        axes.minorticks_off()
        axes.grid(color="#E6E6E6")
        axes.spines[["top", "right"]].set_visible(False)
