"""The folder of a training run: its checkpoints, its metrics log and its learning curve."""

import contextlib
import fcntl
import json
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from hrm.checkpoints import checkpoint
from hrm.checkpoints.checkpoint import BEST, LATEST, Checkpoint
from hrm.training.step import TrainState

LOG, CURVE = "metrics.jsonl", "curve.png"
DAMAGED_BEST = "damaged-best-"  # The start of the name of a folder that keeps one.

Record = dict[str, Any]


class RunFolder:
    """Writes a run's files. Of several processes, only the first does."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records: list[Record] = []
        self.listeners: list[Callable[[Record], None]] = []  # Each gets every new record.
        self._writes = jax.process_index() == 0
        self._worker = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._damaged_best: Path | None = None

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other runs out of the folder, and finishes the last save on the way out.

        Raises:
          ValueError: If training here would overwrite other work. Nothing has been touched.
        """
        self._check_resumable()
        if not self._writes:
            yield
            return
        if self.path.exists() and not (self.path / LATEST).is_dir() and any(self.path.iterdir()):
            raise ValueError(f"{self.path} has files, but no run to resume. Name a new folder.")
        (self.path / LATEST).mkdir(parents=True, exist_ok=True)
        with (self.path / LOG).open("a") as log, self._worker:
            try:
                fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(
                    f"Another run is training in {self.path}. Stop it, or name a new folder."
                ) from None
            try:
                yield
            finally:
                self.finish_saving()

    def read_best(self) -> Checkpoint | None:
        """Returns the best checkpoint, or None before the first.

        Raises:
          checkpoint.DamagedError: If it cannot be opened. The next best then moves it aside.
        """
        if not (folders := checkpoint.step_folders(self.path / BEST)):
            return None
        try:
            if folder := checkpoint.newest(self.path / BEST):
                return checkpoint.read(folder)
            raise checkpoint.DamagedError(checkpoint.why_none(self.path / BEST))
        except checkpoint.DamagedError:
            self._damaged_best = folder or folders[-1]
            raise

    def rewind_log(self, step: int) -> None:
        """Drops what a killed run logged after its checkpoint, since those steps will run again."""
        if not self._writes:
            return
        with (self.path / LOG).open("r+b") as log:
            kept = 0
            for line in log.readlines():
                try:
                    if not line.endswith(b"\n") or (record := json.loads(line))["step"] > step:
                        break
                except (KeyError, TypeError, ValueError):
                    raise ValueError(
                        f"Line {len(self.records) + 1} of {log.name} is no record. Remove it."
                    ) from None
                self.records.append(record)
                kept += len(line)
            log.truncate(kept)

    def log(self, record: Record) -> None:
        """Appends a line to the log. `rewind_log` drops one that a failure has cut short."""
        self.records.append(record)
        if not self._writes:
            return
        try:
            with (self.path / LOG).open("a") as log:
                log.write(json.dumps(record) + "\n")
        except OSError as error:
            raise OSError(f"Could not add to {self.path / LOG} ({error}).") from error
        for listener in self.listeners:
            listener(record)

    def save(self, latest: Checkpoint | None, state: TrainState, best: Checkpoint | None) -> None:
        """Writes NumPy arrays in the background. A failure is raised by the next call."""

        def write() -> None:
            # In this order, a run that resumes from `latest` has not lost an earlier best.
            if best:
                self._move_damaged_best()
                checkpoint.write(self.path / BEST, best)
            if latest:
                checkpoint.write(self.path / LATEST, latest, state)

        self.finish_saving()
        if self._writes:
            self._pending = self._worker.submit(write)

    def finish_saving(self) -> None:
        """Waits for the save that is in progress, and raises its failure."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _move_damaged_best(self) -> None:
        """Keeps it, because its owner may be able to repair it."""
        if damaged := self._damaged_best:
            aside = Path(tempfile.mkdtemp(prefix=DAMAGED_BEST, dir=self.path))
            damaged.rename(aside / damaged.name)
            self._damaged_best = None

    def _check_resumable(self) -> None:
        """Raises ValueError if the folder shows progress, but has no checkpoint to go on from."""
        latest, best, log = self.path / LATEST, self.path / BEST, self.path / LOG
        if checkpoint.newest(latest):
            return
        saved = checkpoint.step_folders(latest) + checkpoint.step_folders(best)
        has_trained = any(folder.name != "0" for folder in saved)
        # A run of version 1 could log steps before a kill cut its first save short.
        has_logged = log.is_file() and log.stat().st_size and not checkpoint.drafts(latest)
        if has_trained or has_logged:
            raise ValueError(
                f"The run in {self.path} cannot resume, because {checkpoint.why_none(latest)}. "
                f"Restore {latest} from a copy, or name a new folder to start afresh."
                + (" Its best checkpoint is still there." if checkpoint.newest(best) else "")
            )
