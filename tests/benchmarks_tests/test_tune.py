"""The sweep, the order of the search, the table, and `flyte-jax tune`."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest

import flyte_jax as fj
from benchmarks import suites, tune
from flyte_jax.__main__ import main
from flyte_jax._measure import search
from flyte_jax._measure.cases import Case
from flyte_jax._measure.sweep import Trial, sweep
from flyte_jax._measure.timing import machine
from pallas_kernels.gemm.config import STRATEGIES
from pallas_kernels.gemm.hopper import backend, tuning
from pallas_kernels.gemm.hopper.schedule import Schedule
from pallas_kernels.gemm.request import Request
from pallas_kernels.hardware import H100
from tests.benchmarks_tests import fake_gpu

CASE = Case(256, 256, 256)
H200 = dataclasses.replace(H100, name="NVIDIA H200")
SCHEME = CASE.schedule().scheme
TRIALS = [Trial(CASE, fj.Config("kern_a_kern_b", 64, 64, 32, stages)) for stages in range(2, 7)]


def test_a_sweep_records_failures_goes_on_and_resumes(tmp_path):
    log = tmp_path / "log.jsonl"
    assert sweep(TRIALS, log, seconds=0, workers=1, build=fake_gpu.must_not_run) == {}
    log.write_text('{"machine": {"dev')  # As a kill leaves it.
    results = sweep(TRIALS, log, seconds=120, workers=2, build=fake_gpu.build)
    assert [results[trial].get("failure") for trial in TRIALS] == [
        None,
        "ValueError('does not compile')",
        "wrong result",
        "It crashed or hung.",
        None,
    ]
    assert sweep(TRIALS, log, seconds=120, workers=1, build=fake_gpu.must_not_run) == results

    row = search.summary(CASE, results, H100)
    assert (row["tried"], row["failed"]) == (5, 3)
    assert fj.Config.from_json(row["config"]) == TRIALS[-1].config


def test_winners_enter_the_table(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "_TABLES", tmp_path)
    other = Trial(Case(64, 64, 64), TRIALS[0].config)
    tune.write_table(tuning.table_path(H100), {other: {"microseconds": 1}})
    tune.write_table(
        tuning.table_path(H100), {t: {"microseconds": -i} for i, t in enumerate(TRIALS)}
    )
    tuning._table.cache_clear()
    assert tuning.look_up(CASE.problem, SCHEME, H100) == TRIALS[-1].config
    assert tuning.look_up(other.case.problem, SCHEME, H100) == other.config
    assert tuning.look_up(CASE.problem, SCHEME, H100, "pack_a_pack_b") is None


def test_the_search_starts_at_the_guess_and_covers_the_family():
    configs = [trial.config for trial in search.search_order([CASE], H100)]
    assert configs[0] == tuning.guess(CASE.problem, SCHEME, H100)
    assert len(set(configs)) == len(configs)
    assert {config.strategy for config in configs} == set(STRATEGIES)
    assert not any(CASE.schedule(config).obstacle for config in configs[::10])


def test_every_scheme_is_searched_and_has_its_own_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "_TABLES", tmp_path)
    case = Case.parse("2048x2048x2048:float32@float32:fast")
    trials = search.search_order([case], H100)[:200]
    results = {trial: {"microseconds": i} for i, trial in enumerate(trials)}
    tune.write_table(tuning.table_path(H100), results)
    tuning._table.cache_clear()
    winners = {case.schedule(trial.config).scheme: trial.config for trial in reversed(trials)}
    assert {scheme.name for scheme in winners} == {"two float16 passes", "three bfloat16 passes"}
    assert {s: tuning.look_up(case.problem, s, H100) for s in winners} == winners


@pytest.mark.parametrize(("gpu", "own"), [(H100, "table"), (H200, "large")], ids=["H100", "H200"])
def test_a_shipped_table_has_its_suite_and_none_of_the_layers(gpu, own):
    def entries(suite):
        return {
            tuning.table_key(case.problem, scheme): Schedule.of(case.problem, scheme, config)
            for case in suites.parse([suite])
            for scheme in backend.schemes_for(case.problem, Request(case.precision), gpu)
            if (config := tuning.look_up(case.problem, scheme, gpu))
        }

    listed = entries(own)
    assert set(listed) == set(json.loads(tuning.table_path(gpu).read_bytes()))
    assert {s.problem for s in listed.values()} == {c.problem for c in suites.parse([own])}
    assert not any(schedule.obstacle for schedule in listed.values())
    assert not entries("layers")


def test_the_command_prints_the_winner_and_names_a_case_without_one(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(search, "hopper_gpu", lambda: H100)
    case, log = Case(64, 64, 8), tmp_path / "log"
    guess, winner, wrong, foreign = search.search_order([case], H100)[:4]
    results = {guess: {"microseconds": 3}, winner: {"microseconds": 2}, wrong: {"failure": "No."}}
    fake_gpu.write_log(log, results, machine())
    fake_gpu.write_log(log, {foreign: {"microseconds": 1}}, {"device": "another"})

    main(["tune", "--cases=64x64x8", "--seconds=0", f"--log={log}"])
    line, config = capsys.readouterr().out.splitlines()
    assert line == (
        f"{case}: 2.0 microseconds, best of 3 tried (1 failed). "
        "The heuristic's takes 1.50 times as long."
    )
    assert fj.Config.from_json(config) == winner.config

    with pytest.raises(SystemExit, match="No config of 8x64x8:flyte24@flyte24 has run"):
        main(["tune", "--cases=64x64x8,8x64x8", "--seconds=0", f"--log={log}"])
    assert config in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--cases=64x64", "'64x64' is not a product"),
        ("--cases=64x64x64:flyte40@float64", "runs in XLA"),
        ("--seconds=nan", "--seconds=nan"),
        ("--workers=0", "--workers=0"),
    ],
)
def test_the_command_refuses_bad_flags(flag, message):
    with pytest.raises(SystemExit, match=message):
        main(["tune", flag])


_WITHOUT_A_GPU = """
import os, sys
import jax
from jax._src import xla_bridge
from flyte_jax.__main__ import console_script
from pallas_kernels import hardware

def target():
    assert xla_bridge._options_from_jax_configs("cuda")["preallocate"] is False
    assert not xla_bridge.backends_are_initialized()
    assert not jax.config.jax_platforms
    assert os.environ == environment
    return hardware.Device("cpu", "cpu")

assert "flyte_jax._measure" not in sys.modules
hardware.target, environment = target, dict(os.environ)
console_script()
"""


def test_the_command_looks_for_a_gpu_and_leaves_its_memory_alone():
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    command = [sys.executable, "-c", _WITHOUT_A_GPU, "tune"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert line.startswith("error: There is nothing to time here")


@pytest.mark.gpu
def test_a_real_trial(tmp_path):
    (result,) = sweep(TRIALS[:1], tmp_path / "log", seconds=120, workers=1).values()
    assert 1e-6 < result["error"] < 5e-6
