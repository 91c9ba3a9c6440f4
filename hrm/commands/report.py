"""What `eval` prints, as text or as JSON."""

import dataclasses
import json

from flyte_jax.internal import printable
from hrm.checkpoints.checkpoint import Checkpoint
from hrm.tasks import Tally
from hrm.training.evaluation import Budget, Scores


@dataclasses.dataclass(frozen=True)
class ScoreReport:
    """A checkpoint's scores on the first `limit` puzzles, or all, of a split of the folder `data`.

    `scores` has `first_halt`, `all_steps` and, if it was asked for, `most_confident`. If the task
    has a judge, `solved` has the share of each that it accepts. `tally` is there if the task votes,
    and `notice` if the checkpoint is not the run's best or the data is not the run's.
    """

    checkpoint: Checkpoint
    data: str
    split: str
    limit: int | None
    scores: dict[str, Scores]
    solved: dict[str, float]
    budget: Budget
    tally: Tally | None
    notice: str | None

    def as_json(self) -> str:
        """Returns one object, in which a score over no labels is null."""
        count = self.scores["first_halt"].count
        voted = {**self.tally.scores, **self.tally.counts} if self.tally else {}
        means = {
            name: {**vars(x), "solved": self.solved.get(name)} if count else None
            for name, x in self.scores.items()
        }
        source = {"count": count, "data": self.data, "split": self.split, "limit": self.limit}
        model = {"step": self.checkpoint.step, "averaged": self.checkpoint.averaged}
        budget = {"blocks": self.budget.blocks(self.checkpoint.config), **self.budget._asdict()}
        rest = {"budget": budget, "notice": self.notice or None}
        return json.dumps(voted | means | source | model | rest)

    def as_text(self, with_budget: bool) -> str:
        """Returns a line for each score that there are labels for."""
        first = self.scores["first_halt"]
        fields: dict[str, str] = {}
        if self.tally:
            scores, counts, _ = self.tally
            fields |= {name: f"{x:.2%}" for name, x in scores.items() if x is not None}
            fields |= {name.replace("_", " ").capitalize(): f"{x:,}" for name, x in counts.items()}
        if first.count:
            fields["Exact accuracy"] = self._each(self._shares("exact_accuracy"))
            if self.solved:
                fields["Solved"] = self._each(self.solved)
            fields["Token accuracy"] = self._each(self._shares("accuracy"))
            fields["Right q_halt"] = self._each(self._shares("q_halt_accuracy"))
            fields["Steps to halt"] = f"{first.steps:.2f} on average"
        if with_budget:
            fields["Budget"] = self._budget()
        count = f"{first.count:,}" if first.count else "none with a label"
        part = "from the start of " if self.limit else ""
        fields["Puzzles"] = f"{count}, {part}the {self.split} split of {self.data}"
        fields["Checkpoint"] = str(self.checkpoint)
        lines = [f"{name + ':':<16} {text}" for name, text in fields.items()]
        return "\n".join(map(printable, [*lines, self.notice] if self.notice else lines))

    def _shares(self, name: str) -> dict[str, float]:
        return {choice: getattr(scores, name) for choice, scores in self.scores.items()}

    def _each(self, shares: dict[str, float]) -> str:
        steps = self.budget.segments
        where = {
            "first_halt": "at the first halt",
            "all_steps": f"after all {steps} steps" if steps > 1 else "after 1 step",
            "most_confident": "at the most confident",
        }
        return ", ".join(f"{share:.1%} {where[choice]}" for choice, share in shares.items())

    def _budget(self) -> str:
        config, (segments, votes) = self.checkpoint.config, self.budget
        factors = {"vote": votes, "segment": segments, "block": Budget(1).blocks(config)}
        product = " × ".join(f"{n:,} {unit}{'s' * (n != 1)}" for unit, n in factors.items())
        each = "for each stored variant" if self.tally else "a puzzle"
        return f"{self.budget.blocks(config):,} block evaluations {each} ({product})"
