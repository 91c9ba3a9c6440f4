"""Times many configs of the GEMM, with a log from which a broken run resumes.

Compiling takes a hundred times as long as timing, so worker processes compile at once and take
turns on the GPU. A kernel that crashes or hangs takes down only them, and the sweep goes on.
"""

import faulthandler
import functools
import itertools
import json
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import jax
import tqdm

import flyte_jax as fj
from benchmarks import report
from benchmarks.cases import Case, checked_error, exact_product
from benchmarks.timing import Call, measure_kernels

Result = dict[str, Any]  # "microseconds" and "error", or else "failure".
Key = tuple[str, str]

_PATIENCE_SECONDS = 30  # For one turn on the GPU.
_TRIALS_PER_TASK = 6  # Of one case, so that they share its operands.

_turn: Any = None  # In a worker, the lock on the GPU.


class Trial(NamedTuple):
    case: Case
    config: fj.Config

    @property
    def key(self) -> Key:
        return str(self.case), self.config.to_json()


def build(trial: Trial) -> Callable[[], Result]:
    """Compiles a trial, and returns the function that checks and times it."""
    case, config = trial
    make_operands, sample_result = _compile_helpers(case)
    multiply = jax.jit(functools.partial(case.multiply, config=config))
    compiled = multiply.lower(*jax.eval_shape(case.random_operands)).compile()

    def run() -> Result:
        operands, exact = _operands(make_operands)
        call = Call(compiled, operands)
        error = checked_error(sample_result(call()), exact, case.tolerance, "The result")
        return {"microseconds": measure_kernels({"": call}, rounds=2)[""], "error": error}

    return run


def sweep(
    trials: Sequence[Trial],
    log: Path,
    seconds: float,
    workers: int,
    build: Callable[[Trial], Callable[[], Result]] = build,
) -> dict[Trial, Result]:
    """Runs, in order, the trials that `log` lacks. Returns all that are done when time is up."""
    deadline, machine = time.time() + seconds, report.machine()
    log.parent.mkdir(parents=True, exist_ok=True)
    log.touch()

    def results() -> dict[Trial, Result]:
        logged = read_log(log, machine)
        return {trial: logged[key] for trial, key in keys.items() if key in logged}

    keys = {trial: trial.key for trial in trials}
    context = multiprocessing.get_context("spawn")
    with tqdm.tqdm(total=len(keys), initial=len(done := results()), unit="config") as progress:
        while len(done) < len(keys) and time.time() < deadline:
            before = len(done)
            with ProcessPoolExecutor(workers, context, _start_worker, (context.Lock(),)) as pool:
                futures = [
                    pool.submit(_work, build, task, log, machine, deadline)
                    for task in _tasks(trial for trial in keys if trial not in done)
                ]
                try:
                    while wait(futures, timeout=2).not_done:
                        progress.update(len(results()) - progress.n)
                finally:
                    pool.shutdown(cancel_futures=True)
            progress.update(len(done := results()) - progress.n)
            if len(done) == before and (error := futures[0].exception()):
                raise RuntimeError("The workers fail before they can try a config.") from error
    return done


def read_log(log: Path, machine: report.Row) -> dict[Key, Result]:
    """Returns the last word on each trial that has run on this kind of machine."""
    results = {}
    for line in log.read_text("utf-8-sig", "replace").splitlines():
        try:
            record = json.loads(line)
            if record["machine"] == machine:
                results[record["case"], record["config"]] = record["result"]
        except (ValueError, KeyError, TypeError):
            continue  # A line that a kill cut short. Its trial runs again.
    return results


def _tasks(trials: Iterable[Trial]) -> Iterable[list[Trial]]:
    for _, group in itertools.groupby(trials, lambda trial: trial.case):
        while task := list(itertools.islice(group, _TRIALS_PER_TASK)):
            yield task


def _start_worker(turn: Any) -> None:
    global _turn
    _turn = turn


def _work(
    build: Callable[[Trial], Callable[[], Result]],
    trials: Sequence[Trial],
    log: Path,
    machine: report.Row,
    deadline: float,
) -> None:
    def record(trial: Trial, result: Result) -> None:
        case, config = trial.key
        with log.open("a", encoding="utf-8") as file:
            entry = {"machine": machine, "case": case, "config": config, "result": result}
            file.write("\n" + json.dumps(entry))

    for trial in itertools.takewhile(lambda _: time.time() < deadline, trials):
        try:
            run = build(trial)
        except Exception as error:
            record(trial, {"failure": f"{error!r:.300}"})
            continue
        with _turn:
            record(trial, {"failure": "It crashed or hung."})  # Unless a later line says otherwise.
            faulthandler.dump_traceback_later(_PATIENCE_SECONDS, exit=True)
            try:
                record(trial, run())
            except ArithmeticError as error:
                record(trial, {"failure": str(error)})
            except Exception as error:
                record(trial, {"failure": f"{error!r:.300}"})
                os._exit(1)  # After a fault on the GPU, nothing more runs in this process.
            faulthandler.cancel_dump_traceback_later()


@functools.cache
def _compile_helpers(case: Case) -> tuple[jax.stages.Compiled, jax.stages.Compiled]:
    def make_operands() -> Any:
        operands = case.random_operands()
        return operands, case.sample_operands(*operands)

    return jax.jit(make_operands).lower().compile(), jax.jit(case.sample_result).lower(
        case.result_type
    ).compile()


@functools.lru_cache(maxsize=1)
def _operands(make_operands: jax.stages.Compiled) -> tuple[Any, Any]:
    operands, sample = make_operands()
    return operands, exact_product(*sample)
