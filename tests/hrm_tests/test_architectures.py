"""Finding architectures by name, and training one that a file adds on a task that a file adds."""

import dataclasses
import pickle
import sys
from pathlib import Path

import pytest

import hrm
from hrm.checkpoints import checkpoint
from hrm.model import architectures
from hrm.model.architecture import architecture_of
from hrm.model.architectures.hrm import ARCHITECTURE
from tests.hrm_tests import models
from tests.hrm_tests.models import CONFIG, command, refusal
from tests.hrm_tests.runs import records, training

pytestmark = pytest.mark.unoptimised

HERE = Path(__file__).parent


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """A folder on Python's path. The toy modules that a test imports are forgotten after it."""
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in list(sys.modules):
        if name.startswith(("hrm_architecture_", "hrm_task_")) or name.endswith(".toy"):
            del sys.modules[name]


def test_a_config_pickled_without_an_architecture_is_an_hrm():
    old = dataclasses.replace(CONFIG)
    del vars(old)["architecture"]
    config = pickle.loads(pickle.dumps(old))
    assert (config, hash(config)) == (CONFIG, hash(CONFIG))
    assert architecture_of(config) is ARCHITECTURE


def test_a_file_in_the_package_is_a_built_in_architecture(scratch, monkeypatch):
    (scratch / "toy.py").write_text((HERE / "hrm_architecture_mixer.py").read_text())
    monkeypatch.setattr(architectures, "__path__", [*architectures.__path__, str(scratch)])
    params = models.shapes_of(models.config(architecture="toy"))
    assert params["mix"]["weight"].shape == (17, 17)
    assert "L_level" not in params


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("json", r"no architecture 'json'.*\(hrm.*hrm_architecture_json.py"),
        ("os.path", "Use a name such as"),
        ("empty", "hrm_architecture_empty has no ARCHITECTURE"),
    ],
)
def test_a_name_finds_nothing_but_an_architecture(name, message, scratch):
    (scratch / "hrm_architecture_empty.py").touch()
    with pytest.raises(ValueError, match=message):
        architecture_of(models.config(architecture=name))


def test_an_unknown_architecture_is_refused_before_anything_is_written(dataset, tmp_path):
    error = refusal(*training(dataset, tmp_path / "run", "--architecture=absent"))
    assert "no architecture 'absent'" in error
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_toy_architecture_learns_a_toy_task(scratch, monkeypatch, no_curve, capsys):
    for file in HERE / "hrm_architecture_mixer.py", HERE / "data_tests" / "hrm_task_reverse.py":
        (scratch / file.name).write_text(file.read_text())
    words, run = scratch / "words", scratch / "run"
    command("data", "--task=reverse", "--generate=words", "--count=200", f"--out={words}")
    flags = "--architecture=mixer", "--steps=150", "--lr=0.03", "--weight_decay=0"
    command(*training(words, run, *flags, "--log_every=150", "--validate_every=150"))
    command("eval", f"--checkpoint={run}", f"--data={words}")
    assert "Exact accuracy:  100.0% at the first halt" in capsys.readouterr().out

    (record,) = records(run)
    assert record["loss"] == pytest.approx(record["lm_loss"] + record["toy_halt_loss"] / 2, 1e-4)
    assert record["steps"] < CONFIG.halt_max_steps  # A fresh HRM would run them all.
    saved = hrm.load_checkpoint(run)
    assert (saved.config.architecture, saved.description.task) == ("mixer", "reverse")

    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry != str(scratch)])
    monkeypatch.delitem(sys.modules, "hrm_architecture_mixer")
    with pytest.raises(ValueError, match=r"hrm_architecture_mixer\.py") as raised:
        hrm.load_checkpoint(run)
    assert not isinstance(raised.value, checkpoint.DamagedError)
