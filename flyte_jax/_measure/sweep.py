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
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import tqdm

import flyte_jax as fj
from flyte_jax._measure.cases import Case, checked_error, exact_product
from flyte_jax._measure.timing import CompiledCall, machine, measure_kernels
from pallas_kernels import dispatch, hardware

Result = dict[str, Any]  # "microseconds" and "error", or else "failure".
Key = tuple[str, str]

WORKERS = min(14, os.cpu_count() or 1)
_PATIENCE_SECONDS = 30  # For one turn on the GPU.
_TRIALS_PER_TASK = 6  # Of one case, so that they share its operands.


class Trial(NamedTuple):
    case: Case
    config: fj.Config

    @property
    def key(self) -> Key:
        return str(self.case), self.config.to_json()


class _Job(NamedTuple):
    tasks: list[list[Trial]]
    build: Callable[[Trial], Callable[[], Result]]
    log: Path
    machine: Mapping[str, str]
    deadline: float


def local_device() -> hardware.Device:
    """Returns JAX's default device, or raises ValueError if its platform does not start.

    Call it before anything else uses JAX, so that this process leaves the memory to others.
    """
    _allocate_on_demand()
    try:
        return hardware.target()
    except RuntimeError as error:
        reason = " ".join(str(error).split())
    except AssertionError:  # JAX passes over CUDA where there is no GPU, and then has no platform.
        reason = f"JAX finds no device for JAX_PLATFORMS={jax.config.jax_platforms}. Unset it."
    raise ValueError(f"There is nothing to time here: {reason}")


def hopper_gpu() -> hardware.Device:
    """Returns `local_device()`, or raises ValueError if the Hopper kernels cannot run on it."""
    gpu = local_device()
    if obstacle := dispatch.HOPPER.obstacle(gpu):
        raise ValueError(f"There is nothing to time here: {obstacle}.")
    return gpu


def build(trial: Trial, names_strategy: bool = False) -> Callable[[], Result]:
    """Compiles a trial, and returns the function that checks and times it.

    Naming the strategy beside the config rules out the schemes that have a guard.
    """
    case, config = trial
    make_operands, sample_result = _compile_helpers(case)
    strategy = config.strategy if names_strategy else None
    multiply = jax.jit(functools.partial(case.multiply, config=config, strategy=strategy))
    compiled = multiply.lower(*jax.eval_shape(case.random_operands)).compile()

    def run() -> Result:
        operands, exact = _operands(make_operands)
        call = CompiledCall(compiled, operands)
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
    deadline, here = time.time() + seconds, machine()
    log.parent.mkdir(parents=True, exist_ok=True)
    log.touch()

    def results() -> dict[Trial, Result]:
        logged = {key: result for where, key, result in log_entries(log) if where == here}
        return {trial: logged[key] for trial, key in keys.items() if key in logged}

    keys = {trial: trial.key for trial in trials}
    with tqdm.tqdm(total=len(keys), initial=len(done := results()), unit="config") as progress:
        while len(done) < len(keys) and time.time() < deadline:
            job = _Job(list(_tasks(t for t in keys if t not in done)), build, log, here, deadline)
            for _ in _supervise(job, workers):
                progress.update(len(results()) - progress.n)
            if len(results()) == len(done) and time.time() < deadline:
                raise RuntimeError("The workers died before they could record anything.")
            done = results()
    return done


def _supervise(job: _Job, workers: int) -> Iterator[None]:
    """Runs the workers until they finish, one dies or they overstay, and yields meanwhile."""
    context = multiprocessing.get_context("spawn")
    shared = context.Lock(), context.Value("i", 0)
    processes = [context.Process(target=_work, args=(job, *shared)) for _ in range(workers)]
    try:
        for process in processes:
            process.start()
        while time.time() < job.deadline + _PATIENCE_SECONDS:
            time.sleep(0.5)
            codes = [process.exitcode for process in processes]
            yield
            if any(codes) or None not in codes:
                break
    finally:
        for process in filter(lambda process: process.is_alive(), processes):
            process.kill()  # A dead worker may have left the others waiting for its turn to end.
            process.join()


def log_entries(log: Path) -> Iterator[tuple[Mapping[str, str], Key, Result]]:
    """Yields each line's machine, trial and result. A trial's last line is the one that counts."""
    for line in log.read_text("utf-8-sig", "replace").splitlines():
        try:
            entry = json.loads(line)
            yield entry["machine"], (entry["case"], entry["config"]), entry["result"]
        except (ValueError, KeyError, TypeError):
            continue  # A line that a kill cut short. Its trial runs again.


def _allocate_on_demand() -> None:
    """Keeps this process from taking three quarters of the GPU's memory when JAX first uses it."""
    jax.config.update("jax_pjrt_client_create_options", {"preallocate": False})


def _tasks(trials: Iterable[Trial]) -> Iterable[list[Trial]]:
    for _, group in itertools.groupby(trials, lambda trial: trial.case):
        while task := list(itertools.islice(group, _TRIALS_PER_TASK)):
            yield task


def _work(job: _Job, turn: Any, next_task: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The supervisor takes it, and ends us.
    _allocate_on_demand()

    def take() -> list[Trial]:
        with next_task.get_lock():
            next_task.value += 1
            return job.tasks[next_task.value - 1] if next_task.value <= len(job.tasks) else []

    def record(trial: Trial, result: Result) -> None:
        case, config = trial.key
        # Workers append, because replacing the file would lose the lines that others write
        # meanwhile. The line break comes first, so that a line cut short spoils no other.
        with job.log.open("a", encoding="utf-8") as file:
            entry = {"machine": job.machine, "case": case, "config": config, "result": result}
            file.write("\n" + json.dumps(entry))

    trials = itertools.chain.from_iterable(iter(take, []))
    for trial in itertools.takewhile(lambda _: time.time() < job.deadline, trials):
        try:
            run = job.build(trial)
        except Exception as error:
            record(trial, {"failure": f"{error!r:.300}"})
            continue
        with turn:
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
