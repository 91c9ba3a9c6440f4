"""The Hierarchical Reasoning Model, as pure functions on flyte weights."""

from hrm.checkpoint import load_checkpoint
from hrm.config import Config
from hrm.inference import predict
from hrm.memory import MemoryTierManager
from hrm.model import apply, workload
from hrm.optim import adam_atan2
from hrm.recipe import Recipe
from hrm.step import init_training, train_step
from hrm.weights import from_state_dict, init

__all__ = [
    "Config",
    "MemoryTierManager",
    "Recipe",
    "adam_atan2",
    "apply",
    "from_state_dict",
    "init",
    "init_training",
    "load_checkpoint",
    "predict",
    "train_step",
    "workload",
]
