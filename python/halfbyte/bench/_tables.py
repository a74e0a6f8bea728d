"""A report as tables for the terminal."""

from collections import defaultdict
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from halfbyte.bench._peers import PEERS
from halfbyte.bench._report import Record, all_cases

_FAILED = "FAILED"


def show(report: Record, console: Console) -> None:
    cases = all_cases(report)
    linear = {name: case for name, case in cases.items() if "products" in case}
    served = {name: case for name, case in cases.items() if "clients" in case}
    models = {name: case for name, case in cases.items() if case["unit"] == "tok/s" and name not in served}
    epilogues = {name: case for name, case in cases.items() if "plain" in case.get("baselines", {})}
    loads = {name: case for name, case in cases.items() if case["unit"] == "s"}
    images = {name: case for name, case in cases.items() if case["unit"] == "ms" and "baselines" in case}
    operators = {
        name: case
        for name, case in cases.items()
        if name not in linear | served | models | epilogues | images | loads
    }
    console.print(Text(f"{report['device']}, halfbyte {report['versions']['halfbyte']}", "bold"))
    for table in (
        _totals("One block's products, in µs", linear),
        _products(linear),
        _sweep(linear),
        _totals("Other operators, in µs", operators),
        _prompts(operators),
        _epilogues(epilogues),
        _totals("An image model's step, in ms", images),
        _models(models),
        _loads(loads),
        _served(served),
    ):
        if table.row_count:
            console.print()
            console.print(table)
    for line in report["notes"]:
        console.print(Text(f"note: {line}", "yellow"), soft_wrap=True)

    steps_by_reason = defaultdict(list)
    for step, reason in report["failures"].items():
        steps_by_reason[reason].append(step)
    for reason, steps in steps_by_reason.items():
        more = f" and {len(steps) - 1} more" if len(steps) > 1 else ""
        console.print(Text(f"{_FAILED} {steps[0]}{more}: {reason}", "red"), soft_wrap=True)


def figure(value: float | None, missing: str = _FAILED) -> str:
    if value is None:
        return missing
    return f"{value:.1f}" if value < 1000 else f"{value:.0f}"


def _table(title: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    """Leaves out the columns that are empty."""
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.min_width = len(title)
    table.collapse_padding = True
    used = [index for index in range(len(headings)) if any(row[index] for row in rows)]
    for index in used:
        is_name = headings[index] in ("case", "product", "automatic", "best")
        table.add_column(headings[index], justify="left" if is_name else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(row[index]) for index in used))
    return table


def _against(baseline: float | None, ours: float | None, form: str) -> str:
    """Our speed as a multiple of the baseline's."""
    return form.format(baseline / ours) if baseline and ours else ""


def _totals(title: str, cases: Record) -> Table:
    rows = []
    for name, case in cases.items():
        value, baselines = case.get("value"), case["baselines"]
        rows.append(
            [
                name,
                figure(value),
                figure(baselines.get("read"), ""),
                _against(baselines.get("read"), value, "{:.0%}"),
                *(figure(baselines.get(peer), "") for peer in PEERS),
                f"{case['over_headline'] - 1:+.0%}" if "over_headline" in case else "",
                f"{case['size_over_fp16']:.3f}" if "size_over_fp16" in case else "",
            ]
        )
    peers = [peer.label for peer in PEERS.values()]
    headings = ["case", "halfbyte", "read", "of read", *peers, "over headline", "size over fp16"]
    return _table(title, headings, rows)


def _products(cases: Record) -> Table:
    def cell(product: Record | None) -> str:
        if product is None:
            return ""
        us, baselines = product.get("us"), product["baselines"]
        share = _against(baselines.get("read"), us, " {:>4.0%}")
        return figure(us) + share + _against(baselines.get("cublas"), us, " {:.2f}x")

    products = [product for case in cases.values() for product in case["products"].items()]
    names = list(dict.fromkeys(name for name, _ in products))
    rows = [[name, *(cell(case["products"].get(part)) for part in names)] for name, case in cases.items()]
    title = "Each product: µs, share of a streaming read's speed"
    if any("cublas" in product["baselines"] for _, product in products):
        title += ", speed-up over cuBLAS"
    return _table(title, ["case", *names], rows)


def _sweep(cases: Record) -> Table:
    rows = []
    for name, case in cases.items():
        for part, product in case["products"].items():
            if times := product.get("sweep"):
                chosen, best = product["kernel"], product["best"]
                passed = sum(us is not None for us in times.values())
                winner = ["=", ""] if best == chosen else [best or "", figure(times.get(best))]
                rows.append(
                    [name, part, chosen, figure(times.get(chosen)), *winner, f"{passed}/{len(times)}"]
                )
    return _table("Kernel sweep", ["case", "product", "automatic", "µs", "best", "µs", "passed"], rows)


def _prompts(cases: Record) -> Table:
    rows = []
    for name, case in cases.items():
        if "tflops" in case:
            times = [case["value"], *(case["baselines"].get(peer) for peer in PEERS)]
            rows.append([name, *(figure(case["tflops"] * case["value"] / us) if us else "" for us in times)])
    headings = ["case", "halfbyte", *(peer.label for peer in PEERS.values())]
    return _table("Attention over prompts, in TFLOP/s of the causal half", headings, rows)


def _epilogues(cases: Record) -> Table:
    rows = []
    for name, case in cases.items():
        value, baselines = case["value"], case["baselines"]
        plain, unfused = baselines["plain"], baselines.get("unfused")
        if "torch-ending" in baselines:
            unfused = plain + baselines["torch-ending"]
        speed_up = _against(unfused, value, "{:.2f}x")
        rows.append([name, figure(value), figure(plain), figure(unfused, ""), speed_up])
    return _table("Fused epilogues, in µs", ["case", "fused", "without it", "unfused", "speed-up"], rows)


def _models(cases: Record) -> Table:
    def gigabytes(count: int | None) -> str:
        return "" if count is None else f"{count / 1e9:.2f}"

    rows = [
        [
            name,
            figure(case.get("value")),
            f"{case['step_ms']:.2f}" if "step_ms" in case else "",
            gigabytes(case.get("model_bytes")),
            gigabytes(case.get("cache_bytes")),
            f"{case['nonzero_share']:.1%}" if "nonzero_share" in case else "",
        ]
        for name, case in cases.items()
    ]
    titles = ["case", "tokens/s", "ms a step", "GB without cache", "GB of cache", "channel mix not zero"]
    return _table("Whole models", titles, rows)


def _loads(cases: Record) -> Table:
    rows = [
        [name, figure(case.get("value")), figure(case.get("with_torch"), "")] for name, case in cases.items()
    ]
    return _table(
        "Loading in a new process, in seconds", ["case", "halfbyte", "with PyTorch installed"], rows
    )


def _served(cases: Record) -> Table:
    rows = [
        [
            name,
            f"{figure(case.get('value'))} {case['unit']}",
            *(" / ".join(map(figure, case.get(key, []))) for key in ("first_token_ms", "between_tokens_ms")),
        ]
        for name, case in cases.items()
    ]
    titles = ["case", "halfbyte", "to the first token", "between tokens"]
    return _table("Through HTTP; times are the median / 99th percentile in ms", titles, rows)
