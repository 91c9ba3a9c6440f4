"""Recursive reasoners, the HRM and the TRM, as pure functions on flyte weights."""

from hrm.checkpoints.checkpoint import load_checkpoint
from hrm.checkpoints.saving import save_checkpoint
from hrm.config import Config
from hrm.model.forward import apply, workload
from hrm.model.inference import predict
from hrm.model.weights import from_state_dict, init
from hrm.optim import adam_atan2
from hrm.recipe import Recipe
from hrm.tiers.memory import MemoryTierManager
from hrm.training.step import init_training, train_step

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
    "save_checkpoint",
    "train_step",
    "workload",
]
