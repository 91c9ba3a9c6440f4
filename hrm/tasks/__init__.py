"""The tasks: how each kind of puzzle is read, made, augmented, checked, scored and shown.

A task is a module that defines `TASK`, a `Task`, and it has that module's name. Ours are the public
modules of this package. Anyone else's task NAME is a module `hrm_task_NAME` on Python's path.
"""

from hrm.tasks._contents import Arrays, BuildOptions, Contents, Kind
from hrm.tasks._lookup import built_in, find
from hrm.tasks._symmetries import Symmetries
from hrm.tasks._task import Answer, Generator, Question, Tally, Task, UnusableError, Verdict

__all__ = [
    "Answer",
    "Arrays",
    "BuildOptions",
    "Contents",
    "Generator",
    "Kind",
    "Question",
    "Symmetries",
    "Tally",
    "Task",
    "UnusableError",
    "Verdict",
    "built_in",
    "find",
]
