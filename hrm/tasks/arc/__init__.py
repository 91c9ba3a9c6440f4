"""ARC: each task shows a rule by pairs of coloured grids, and asks for it on other grids."""

from hrm.tasks._squares import rows_and_columns
from hrm.tasks._task import Question, Task
from hrm.tasks.arc import building, canvas, reader, voting


def _read(data: bytes, name: str) -> list[Question]:
    return [
        Question(number, canvas.KIND, canvas.encode(pair.input).tobytes(), puzzle=task.name)
        for task in reader.parse(data, name)
        for number, pair in enumerate(task.test, 1)
    ]


TASK = Task(
    read=_read,
    make=building.make,
    recognises=canvas.recognises,
    coordinates=rows_and_columns,
    vote=voting.vote,
    show=canvas.show,
)
