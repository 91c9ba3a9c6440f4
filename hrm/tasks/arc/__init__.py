"""ARC: each task shows a rule by pairs of coloured grids, and asks for it on other grids."""

import numpy as np

from flyte_jax.internal import printable
from hrm.tasks._squares import rows_and_columns
from hrm.tasks._task import Question, Task
from hrm.tasks.arc import building, canvas, reader, voting


def _read(data: bytes, name: str) -> list[Question]:
    questions = []
    for task in reader.parse(data, name):
        if task.flaw:
            raise ValueError(f"{name}, task {printable(task.name)}: {task.flaw}. Leave it out.")
        shown = tuple((_tokens(pair.input), _tokens(pair.output)) for pair in task.train)
        for number, pair in enumerate(task.test, 1):
            questions.append(
                Question(number, canvas.KIND, _tokens(pair.input), None, task.name, shown)
            )
    return questions


def _tokens(grid: np.ndarray | None) -> bytes:
    return b"" if grid is None else canvas.encode(grid).tobytes()


def _is_known(question: Question, inputs: np.ndarray, labels: np.ndarray) -> bool:
    """Says whether the dataset has all of the question's demonstrations, at whatever offset."""
    known = {
        (_tokens(canvas.find(x)), _tokens(canvas.find(y)))
        for x, y in zip(inputs, labels, strict=True)
    }
    return known.issuperset(question.demonstrations)


TASK = Task(
    read=_read,
    make=building.make,
    takes_samples=True,
    recognises=canvas.recognises,
    coordinates=rows_and_columns,
    is_known=_is_known,
    is_answer=lambda answer: canvas.crop(np.frombuffer(answer, np.uint8)).size > 0,
    vote=voting.vote,
    show=canvas.show,
)
