"""Takes cases through the workers, ours first and then each peer's, and fills in the report."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass

from halfbyte._errors import Error
from halfbyte.bench import _own, _peers
from halfbyte.bench._cases import Case, LinearCase, LoadCase, Matrix, ModelCase, OperatorCase, ServeCase
from halfbyte.bench._image_step import StepCase
from halfbyte.bench._report import Record, all_cases, total
from halfbyte.bench._worker import Worker, WorkerError

_MOST_FAULTS = 6  # Each costs a new process and new weights.


@dataclass(frozen=True)
class Settings:
    target: _own.Target
    time_limit: float  # Seconds for one measurement.
    peers: tuple[str, ...] = ()
    kernel: str | None = None
    sweep: bool = False

    @property
    def set_up_limit(self) -> float:
        """Seconds for a step that also builds a matrix or a model, or imports or compiles a peer."""
        return 4 * self.time_limit


def run(cases: Sequence[Case], settings: Settings, report: Record, on_result: Callable[[str], None]) -> None:
    """Calls `on_result` with the name of each step once the report holds it. Failures go in the report."""
    with ExitStack() as workers:
        worker = workers.enter_context(closing(Worker(settings.target.device, _MOST_FAULTS)))
        peer_runs = []
        for name in settings.peers:
            peer_cases = [
                case for case in cases if isinstance(case, LinearCase | OperatorCase) and name in case.peers
            ]
            if peer_cases and _peers.is_installed(name):
                peer_worker = workers.enter_context(closing(Worker(settings.target.device)))
                peer_worker.submit(
                    _peers.load, name
                )  # Imports take seconds, which pass while ours are timed.
                peer_runs.append((_PeerRun(name, peer_worker, settings, report), peer_cases))
            elif peer_cases:
                peer = _peers.PEERS[name]
                report["notes"].append(f"{peer.label} was not timed: {peer.package} is not installed")

        own_run = _OwnRun(worker, settings, report)

        def enter(case: Case, record: Record) -> None:
            if "skipped" in record:
                report["notes"].append(f"{case.name} was not timed: {record['skipped']}")
                return
            report["cases" if "value" in record else "incomplete"][case.name] = record
            on_result(case.name)

        for case in cases:
            if not isinstance(case, ServeCase | LoadCase):
                enter(case, own_run.measure(case))
        worker.close()
        for case in cases:
            if isinstance(case, LoadCase):
                enter(case, _load(case, settings, report))
        for _, served in itertools.groupby((c for c in cases if isinstance(c, ServeCase)), lambda c: c.model):
            _serve(list(served), settings, report, enter)

        for peer_run, peer_cases in peer_runs:
            for step in peer_run.steps(peer_cases):
                on_result(step)


def _load(case: LoadCase, settings: Settings, report: Record) -> Record:
    from halfbyte.bench import _loading  # It would slow the start of every command.

    try:
        return {"unit": "s"} | _loading.measure(case, settings.target.device, settings.set_up_limit)
    except (Error, OSError) as error:
        report["failures"][case.name] = str(error)
        return {"unit": "s"}


def _serve(
    cases: list[ServeCase], settings: Settings, report: Record, enter: Callable[[Case, Record], None]
) -> None:
    """Cases of one model share a server, which is a process of its own and so needs no worker."""
    import asyncio  # It would slow the start of every command.

    from halfbyte.bench import _serving

    def facts(case: ServeCase) -> Record:
        return {"unit": "ms" if case.long_prompt else "tok/s", "clients": case.clients}

    limit = 2 * settings.set_up_limit
    try:
        with _serving.running_server(cases[0].model, settings.target.device, limit) as server:
            while cases:
                record = facts(cases[0]) | _serving.measure(cases[0], server, limit)
                enter(cases.pop(0), record)
    except (Error, OSError, asyncio.TimeoutError) as error:
        for case in cases:
            report["failures"][case.name] = str(error) or f"no result in {limit:g} s"
            enter(case, facts(case))


@contextmanager
def _recorded(report: Record, step: str) -> Iterator[None]:
    try:
        yield
    except WorkerError as error:
        report["failures"][step] = str(error)


def _sum_baseline(record: Record, name: str) -> None:
    microseconds = total(product["baselines"].get(name) for product in record["products"].values())
    if microseconds is not None:
        record["baselines"][name] = microseconds


class _OwnRun:
    def __init__(self, worker: Worker, settings: Settings, report: Record) -> None:
        self._worker = worker
        self._settings = settings
        self._report = report
        self._faulty_kernels: set[str] = set()

    def measure(self, case: LinearCase | ModelCase | OperatorCase) -> Record:
        if isinstance(case, LinearCase):
            return self._linear(case)
        return self._model(case) if isinstance(case, ModelCase) else self._operator(case)

    def _linear(self, case: LinearCase) -> Record:
        products = {matrix.name: self._product(case, matrix) for matrix in case.matrices}
        record: Record = {}
        value = total(product.get("us") for product in products.values())
        if value is not None:
            record["value"] = value
            if case.headline in self._report["cases"]:
                record["over_headline"] = value / self._report["cases"][case.headline]["value"]
        record.update(unit="us", rows=case.rows, dtype=case.dtype, baselines={}, products=products)
        _sum_baseline(record, "read")
        return record

    def _model(self, case: ModelCase) -> Record:
        record: Record = {"unit": "tok/s", "sequences": case.sequences, "context": case.context}
        with _recorded(self._report, case.name):
            settings = self._settings
            record |= self._worker.call(settings.set_up_limit, _own.time_model, settings.target, case)
        return record

    def _operator(self, case: OperatorCase) -> Record:
        record: Record = {"unit": "ms" if isinstance(case, StepCase) else "us", "baselines": {}}
        with _recorded(self._report, case.name):
            limit, target = self._settings.set_up_limit, self._settings.target
            if isinstance(case, StepCase):
                record |= self._worker.call(limit, _own.time_step, target, case)
            else:
                record |= self._worker.call(limit, case.measure, target.device, target.rotation_bytes)
        return record

    def _product(self, case: LinearCase, matrix: Matrix) -> Record:
        step = f"{case.name} {matrix.name}"
        product: Record = asdict(matrix) | {"bytes": matrix.bytes, "baselines": {}}
        del product["name"]
        candidates: list[str] = []
        with _recorded(self._report, step):
            facts, candidates = self._prepare(case, matrix)
            product.update(facts, kernel=self._settings.kernel or facts["kernel"])
            product.update(self._time(case, matrix, product["kernel"], forced=bool(self._settings.kernel)))
        if self._settings.sweep:
            product["sweep"] = sweep = dict.fromkeys(candidates)
            for kernel in candidates:
                with _recorded(self._report, f"{step} {kernel}"):
                    sweep[kernel] = self._time(case, matrix, kernel, forced=True)["us"]
            timed = {kernel: us for kernel, us in sweep.items() if us is not None}
            product["best"] = min(timed, key=timed.__getitem__, default=None)
        return product

    def _prepare(self, case: LinearCase, matrix: Matrix) -> tuple[Record, list[str]]:
        settings = self._settings
        return self._worker.call(settings.set_up_limit, _own.prepare, settings.target, matrix, case.rows)

    def _time(self, case: LinearCase, matrix: Matrix, kernel: str, forced: bool) -> Record:
        if kernel in self._faulty_kernels:
            raise WorkerError("not run: its kernel faulted earlier")
        self._prepare(case, matrix)  # Already done, unless a fault has replaced the worker.
        arguments = (self._settings.target, matrix, case.rows, case.dtype, kernel if forced else "")
        try:
            return self._worker.call(self._settings.time_limit, _own.time_product, *arguments)
        except WorkerError as error:
            if error.fatal:
                self._faulty_kernels.add(kernel)
            raise WorkerError(f"{kernel}: {error}") from None


@dataclass
class _PeerRun:
    name: str
    worker: Worker  # Has been told to load the peer.
    settings: Settings
    report: Record

    def steps(self, cases: Sequence[LinearCase | OperatorCase]) -> Iterator[str]:
        with closing(self.worker), _recorded(self.report, self.name):
            versions = self.worker.result(self.settings.set_up_limit)
            if versions is None:
                label = _peers.PEERS[self.name].label
                self.report["notes"].append(f"{label} was not timed: the installed PyTorch cannot use a GPU")
            else:
                self.report["versions"].update(versions)
                yield from self._time_cases(cases)
        yield self.name

    def _time_cases(self, cases: Sequence[LinearCase | OperatorCase]) -> Iterator[str]:
        limit, target = _peers.PEERS[self.name].patience * self.settings.set_up_limit, self.settings.target
        linear = [case for case in cases if isinstance(case, LinearCase)]
        self.worker.call(limit, _peers.prepare, self.name, target, linear)
        for case in cases:
            if (record := all_cases(self.report).get(case.name)) is None:  # It was skipped.
                continue
            with _recorded(self.report, f"{self.name} {case.name}"):
                if isinstance(case, OperatorCase):
                    arguments = (self.name, target, case)
                    record["baselines"][self.name] = self.worker.call(limit, _peers.time_operator, *arguments)
                else:
                    for matrix in case.matrices:
                        record["products"][matrix.name]["baselines"][self.name] = self._time(case, matrix)
                    _sum_baseline(record, self.name)
            yield f"{self.name} {case.name}"
        if self.name == "cublas":
            (matrix,) = _peers.PEAK.matrices
            operations = 2 * _peers.PEAK.rows * matrix.out_features * matrix.in_features
            self.report["peak_tflops"] = operations / self._time(_peers.PEAK, matrix) / 1e6

    def _time(self, case: LinearCase, matrix: Matrix) -> float:
        # A peer's first call may load hundreds of megabytes of kernels.
        arguments = (self.name, self.settings.target, matrix, case.rows, case.dtype)
        return self.worker.call(self.settings.set_up_limit, _peers.time_product, *arguments)
