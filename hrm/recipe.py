"""How a model is trained."""

import dataclasses

from hrm.fields import check_choices, check_integers, check_numbers
from hrm.model.weights import FORMATS


@dataclasses.dataclass(frozen=True)
class Recipe:
    """With the model and the data, this decides the weights at every step.

    Attributes:
      steps: The run makes this many updates, over which the learning rates fall.
      batch_size: A step has this many rows, on all devices together.
      lr: Adam-atan2's learning rate peaks at this value.
      weight_decay: Adam-atan2 decays the weights by this times its learning rate.
      beta1: Adam-atan2's first moment decays by this factor in each step.
      beta2: Adam-atan2's second moment decays by this factor in each step.
      puzzle_emb_lr: The learning rate of the puzzle embedding's SignSGD peaks at this value.
      puzzle_emb_weight_decay: SignSGD decays a batch's rows by this times its learning rate.
      lr_warmup_steps: All learning rates rise over this many updates.
      lr_min_ratio: All learning rates fall along a cosine to this share of their peak.
      average_decay: The weights' moving average decays by this factor. 0 keeps no average.
      weight_format: The matrices and their average are stored as flyte24, flyte16 or float32.
      moment_format: The optimisers' moments are stored as flyte24, flyte16 or float32.
      augment: If this is set, each puzzle gets a random symmetry of its task, on the device.
      extra_clues: At most this share of a puzzle's blanks is filled in, to make it easier.
      seed: The seed decides the initial weights, the batches, the symmetries and the rounding.
      muon_lr: Muon trains the blocks' matrices at this peak rate. 0 leaves them to Adam.
      muon_momentum: Muon's Nesterov momentum decays by this factor in each step.
      muon_weight_decay: Muon decays the weights by this times its learning rate.
      clip_norm: A gradient whose norm is above this is scaled down to it. 0 clips nothing.
      auxiliary_loss: The task's own loss counts this many times beside the token loss.
      feedback_noise: In half of the rows, this share of the answer that is fed back is random.
      average_warmup: If this is set, the average moves faster at first, to forget its start.
    """

    steps: int
    batch_size: int = 768
    lr: float = 1e-4
    weight_decay: float = 1.0
    beta1: float = 0.9
    beta2: float = 0.95
    puzzle_emb_lr: float = 1e-4
    puzzle_emb_weight_decay: float = 1.0
    lr_warmup_steps: int = 2000
    lr_min_ratio: float = 1.0
    average_decay: float = 0.0
    weight_format: str = "flyte24"
    moment_format: str = "float32"
    augment: bool = False
    seed: int = 0
    extra_clues: float = 0.0
    muon_lr: float = 0.0
    muon_momentum: float = 0.6
    muon_weight_decay: float = 0.005
    clip_norm: float = 0.0
    auxiliary_loss: float = 0.0
    feedback_noise: float = 0.0
    average_warmup: bool = True

    def __post_init__(self) -> None:
        check_integers(self, "steps", "batch_size", least=1)
        check_integers(self, "lr_warmup_steps", "seed", least=0)
        check_numbers(self, "steps", "lr_warmup_steps", "seed", most=2**31 - 1)
        check_numbers(self, "lr", "weight_decay", "puzzle_emb_lr", "puzzle_emb_weight_decay")
        check_numbers(self, "muon_lr", "muon_weight_decay", "clip_norm", "auxiliary_loss")
        check_numbers(self, "beta1", "beta2", "muon_momentum", "average_decay", most=0.999999)
        check_numbers(self, "lr_min_ratio", "extra_clues", "feedback_noise", most=1)
        check_choices(self, "weight_format", "moment_format", among=FORMATS)
        check_choices(self, "augment", "average_warmup", among=(True, False))
