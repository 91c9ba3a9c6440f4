"""The training loop: it steps, logs, validates and saves, and resumes where it stopped."""

import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from flyte_jax.internal import printable
from hrm import parallel, tasks
from hrm.checkpoints import checkpoint
from hrm.checkpoints.checkpoint import LATEST, Checkpoint
from hrm.checkpoints.run_folder import CURVE, DAMAGED_BEST, Record, RunFolder
from hrm.model.architecture import Params, Sums
from hrm.recipe import Recipe
from hrm.training import curve, evaluation, feed, fine_tuning, tensorboard
from hrm.training.act import Batch
from hrm.training.job import TrainingJob, resume
from hrm.training.step import STATE_SPECS, TrainState, init_training, train_step
from hrm.training.updates import learning_rate

# The host queues this much work before it waits for the device, and looks at the loss and clock.
_BURST_SECONDS = 0.5


def train(job: TrainingJob, interrupted: Callable[[], bool] = lambda: False) -> int:
    """Trains until the last step, the time limit or an interruption, and returns the step reached.

    Raises:
      FloatingPointError: If the loss or the state stops being finite. Nothing of it is saved.
    """
    job.check_agreement()
    folder = RunFolder(job.out)
    with folder.claimed():
        run = _Run(job, folder)
        with tensorboard.following(folder) if job.tensorboard else contextlib.nullcontext():
            if run.step < job.recipe.steps:
                run.advance(interrupted)
    if folder.records and jax.process_index() == 0:
        try:
            curve.draw(folder.records, job.out / CURVE)
        except ModuleNotFoundError:
            _say(f"{CURVE} needs matplotlib. Install flyte-jax[plots], and run this again.")
    if best := run.best:
        _say(f"Best: {best}, {best.score[0]:.1%} exact in validation.")
    return run.step


class _Run:
    """A job in progress: its state on the devices, its step, and its best checkpoint so far."""

    def __init__(self, job: TrainingJob, folder: RunFolder) -> None:
        self.job, self.folder = job, folder
        self.task = tasks.find(job.training.description.task)
        self.best: Checkpoint | None = None
        size, parts = job.recipe.batch_size, job.microbatches
        count, held_out = math.ceil(job.validation_size / size), job.validation is not job.training
        self.validation = evaluation.validation_batches(
            job.validation, size // parts, count * parts, held_out=held_out
        )
        if latest := checkpoint.newest(job.out / LATEST):
            state, earlier = resume(job, latest)
            try:
                self.best = folder.read_best()
            except checkpoint.DamagedError as error:
                _say(
                    f"The best checkpoint is damaged: {error.__cause__ or error}. The next "
                    f"validation chooses another, and moves it to {job.out / DAMAGED_BEST}*."
                )
            _say(f"{job.out} is at step {state.step:,} of {job.recipe.steps:,}.")
            if earlier.steps != job.recipe.steps:
                rate, before = _rate(job.recipe, state.step + 1), _rate(earlier, state.step)
                _say(
                    f"Its schedule grows from {earlier.steps:,} steps to {job.recipe.steps:,}, so "
                    f"its learning rate is now {rate:.3g}, after {before:.3g}."
                )
        else:
            state = parallel.fetch(init_training(job.config, job.recipe, _first_weights(job)))
        # This also makes every process finish reading before the first writes.
        if parallel.disagreements({"step": int(state.step)}):
            raise ValueError(f"The processes see different runs in {job.out}. Use a shared folder.")
        self.step = self.saved_step = self.logged_step = int(state.step)
        if not latest:
            folder.save(self._describe(state.params), state, best=None)
        folder.rewind_log(self.step)
        self.state: TrainState = parallel.place(state, job.mesh, STATE_SPECS)
        self.totals: Sums | None = None

    def advance(self, interrupted: Callable[[], bool]) -> None:
        """Trains in bursts of steps, and logs, validates and saves between them."""
        job, first_step = self.job, self.step
        earlier = self.folder.records[-1] if self.folder.records else {}
        earlier_seconds = earlier.get("seconds", 0)
        earlier_training_seconds = earlier.get("training_seconds") or earlier_seconds
        self.folder.finish_saving()  # A log with no checkpoint behind it would look like lost work.
        self._compile()
        if self.best:  # The validation examples may not be those that it was scored on.
            params = parallel.place(self.best.params, job.mesh, parallel.WHOLE)
            score = _score(self._evaluate(params, self.validation).first_halt)
            self.best = dataclasses.replace(self.best, score=score)
        start, training_seconds, burst = time.monotonic(), 0.0, 1
        hidden = jax.process_index() != 0
        bar = tqdm(total=job.recipe.steps, initial=self.step, unit="step", disable=hidden)
        with bar, self._batches() as batches:
            while burst:
                burst_start = time.monotonic()
                record = self._run_steps(itertools.islice(batches, burst))
                now = time.monotonic()
                bar.set_postfix_str(_progress(record), refresh=False)
                bar.update(burst)
                seconds_left = 0 if interrupted() else job.time_limit - (now - start)
                burst = self._next_burst((now - burst_start) / burst, seconds_left)
                record["seconds"] = round(earlier_seconds + now - start, 2)
                training_seconds += now - burst_start
                record["training_seconds"] = round(earlier_training_seconds + training_seconds, 2)
                self._record(record, is_last=not burst)
        steps, other_seconds = self.step - first_step, time.monotonic() - start - training_seconds
        each = f", {1000 * training_seconds / steps:.2f} ms each" * (steps > 1)
        _say(f"Ran {steps:,} step{'s' * (steps > 1)} in {training_seconds:.1f} s{each}.")
        _say(f"Validating and saving took {other_seconds:.1f} s more.")

    def _compile(self) -> None:
        """Runs each program once and drops the results, before the clock starts."""
        start, job = time.monotonic(), self.job
        _say("Compiling.")
        copy = parallel.place(parallel.fetch(self.state), job.mesh, STATE_SPECS)
        with self._batches() as batches:
            _, sums = self._step(copy, next(batches))
        jax.block_until_ready(_add(sums, sums))
        self._evaluate(self.state.params, self.validation[:1])
        _say(f"Compiled in {time.monotonic() - start:.1f} s.")

    def _batches(self) -> contextlib.AbstractContextManager[Iterator[Batch]]:
        job = self.job
        return contextlib.closing(feed.batches(job.training, job.recipe, job.mesh, self.step))

    def _step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Sums]:
        job = self.job
        settings = job.config, job.recipe, job.plan, job.mesh, self.task, job.microbatches
        return train_step(state, batch, *settings)

    def _run_steps(self, batches: Iterable[Batch]) -> Record:
        """Runs steps, and then returns the means since the last record."""
        queued = []
        for batch in batches:
            self.state, sums = self._step(self.state, batch)
            queued.append(sums)
            parallel.limit_queue(queued)
            self.totals = _add(self.totals, sums) if self.totals else sums
            self.step += 1
        totals = jax.tree.map(float, jax.device_get(self.totals))
        if not math.isfinite(totals["loss"]):
            raise self._diverged(f"The loss became {totals['loss']}")
        rows = (self.step - self.logged_step) * self.job.recipe.batch_size
        losses = {name: total / rows for name, total in totals.items() if name.endswith("loss")}
        scores = vars(evaluation.means(totals)) if totals["count"] else {}
        return {"step": self.step} | losses | scores

    def _next_burst(self, step_seconds: float, seconds_left: float) -> int:
        """Returns how many steps to queue next, or 0 if any process is to stop."""
        job, step_seconds = self.job, max(step_seconds, 1e-6)
        until_due = (every - self.step % every for every in (job.log_every, job.validate_every))
        fitting = min(max(_BURST_SECONDS, step_seconds), max(seconds_left, 0)) / step_seconds
        return parallel.least(min(int(fitting), job.recipe.steps - self.step, *until_due))

    def _record(self, record: Record, is_last: bool) -> None:
        """Logs, validates and saves, as far as each is due."""
        saves = is_last or self.step % self.job.validate_every == 0
        if not saves and self.step % self.job.log_every:
            return
        self.totals, self.logged_step = None, self.step
        record = record | {"lr": _rate(self.job.recipe, self.step)}
        if not saves:
            self.folder.log(record)
            return
        if not _is_finite(state := parallel.fetch(self.state)):
            raise self._diverged("The weights or their moments stopped being finite")
        latest = self._describe(state.params)
        # A scheduler that has asked for a stop may not wait for the validation.
        if stops_early := is_last and self.step < self.job.recipe.steps:
            _say(f"Stopping at step {self.step:,}. Saving, and then validating.")
            self.folder.save(latest, state, best=None)
        scores, best = self._validate(state)
        self.folder.log(record | scores)
        self.folder.save(None if stops_early else latest, state, best)
        self.saved_step, self.best = self.step, best or self.best

    def _validate(self, state: TrainState) -> tuple[Record, Checkpoint | None]:
        """Returns the scores of the weights and of their average, and a new best if one is."""
        record: Record = {}
        candidates = []
        for name in ("weights", "average") if state.average else ("weights",):
            averaged = name == "average"
            params = self.state.params | (self.state.average if averaged else {})
            first_halt, all_steps = self._evaluate(params, self.validation)
            record |= {f"valid/{name}/{key}": value for key, value in vars(first_halt).items()}
            record[f"valid/{name}/exact_accuracy_after_all_steps"] = all_steps.exact_accuracy
            params = state.params | (state.average if averaged else {})
            candidates.append(self._describe(params, averaged=averaged, score=_score(first_halt)))
        # Both may be perfect on training examples. Then the average is better on new ones.
        winner = max(candidates, key=lambda candidate: (candidate.score, candidate.averaged))
        _say(f"Step {self.step:,}: {winner.score[0]:.1%} exact in validation.")
        # After a kill the best may be ahead of the latest. Those steps have been judged already.
        wins = not self.best or (winner.score >= self.best.score and self.step > self.best.step)
        return record, winner if wins else None

    def _evaluate(self, params: Params, batches: Iterable[Batch]) -> evaluation.Evaluation:
        job = self.job
        return evaluation.evaluate(params, job.config, job.plan, job.mesh, batches)

    def _describe(self, params: Params, **validation: Any) -> Checkpoint:
        job = self.job
        fields = {"step": self.step, "fingerprints": job.fingerprints(), **validation}
        fields |= {"origin": job.init and str(job.init), "preset": job.preset}
        return Checkpoint(params, job.config, job.training.description, job.recipe, **fields)

    def _diverged(self, what: str) -> FloatingPointError:
        return FloatingPointError(
            f"{what} by step {self.step:,}. The checkpoint of step {self.saved_step:,} in "
            f"{self.job.out} is intact. Train again in a new folder, with a lower learning rate."
        )


def _first_weights(job: TrainingJob) -> Params | None:
    """Returns the weights that `job.init` gives, if there is one, and says which it could not."""
    if not job.init:
        return None
    folder, notice = checkpoint.locate(job.init)
    source, description = checkpoint.read(folder), job.training.description
    params, notes = fine_tuning.carry_over(source, job.config, job.recipe, description)
    for line in filter(None, [notice, f"Starting from {source} of {job.init}.", *notes]):
        _say(line)
    return params


def _rate(recipe: Recipe, step: int) -> float:
    return float(learning_rate(recipe, int(step)))


def _score(scores: evaluation.Scores) -> tuple[float, float]:
    """Returns what checkpoints are ranked by: exact accuracy, and then token accuracy."""
    return scores.exact_accuracy, scores.accuracy


@jax.jit
def _add(totals: Sums, sums: Sums) -> Sums:
    return jax.tree.map(jnp.add, totals, sums)


def _is_finite(state: TrainState) -> bool:
    # A flyte is finite if its first plane is. The carry is, or the loss would not be.
    leaves = jax.tree.leaves(state._replace(carry=None))
    return all(np.isfinite(leaf).all() for leaf in leaves)


def _progress(record: Record) -> str:
    exact = f"{record['exact_accuracy']:.1%}" if "exact_accuracy" in record else "-"
    return f"loss {record['loss']:.3f}, exact {exact}"


def _say(message: str) -> None:
    """Prints a line above the progress bar, escaped, in the first process alone."""
    if jax.process_index() == 0:
        tqdm.write(printable(message))
