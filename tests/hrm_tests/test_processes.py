"""Training in two processes, which meet on the loopback interface."""

import socket

import chex
import jax
import pytest

import flyte_jax as fj
from hrm import data, parallel
from tests.hrm_tests.runs import losses, on_cpu, run_processes, saved_state, training

GLOO_ON_LOOPBACK = """
import functools
from jax._src.lib import _jax
_jax.make_gloo_tcp_collectives = functools.partial(
    _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
)
"""

SIGTERM_TO_THE_SECOND = """
import os, signal, sys
from hrm.training import loop
step = loop.train_step
def stepping(state, *args):
    if "--process_id=1" in sys.argv and int(state.step) == 2:
        os.kill(os.getpid(), signal.SIGTERM)
    return step(state, *args)
loop.train_step = stepping
"""


def joined(*commands):
    with socket.create_server(("127.0.0.1", 0)) as server:
        flags = f"--coordinator=127.0.0.1:{server.getsockname()[1]}", "--processes=2"
    return [(*command, *flags, f"--process_id={i}") for i, command in enumerate(commands)]


@pytest.mark.slow
@on_cpu
def test_two_processes_save_on_a_sigterm_to_either_and_match_one_device(dataset, tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    both = [training(dataset, two)] * 2
    assert run_processes(GLOO_ON_LOOPBACK + SIGTERM_TO_THE_SECOND, 1, *joined(*both)) == [0, 130]
    assert saved_state(two).step == 3
    assert run_processes(GLOO_ON_LOOPBACK, 1, *joined(*both), training(dataset, one)) == [0, 0, 0]
    states = jax.jit(fj.decode_tree)([saved_state(one), saved_state(two)])
    chex.assert_trees_all_close(*states, atol=5e-4, rtol=1e-4)
    chex.assert_trees_all_close(losses(one), losses(two), rtol=1e-4)


@pytest.mark.slow
@on_cpu
def test_processes_with_other_flags_or_data_all_stop(dataset, tmp_path, capfd):
    other, run = tmp_path / "other", tmp_path / "run"
    data.build(other, generate="sudoku4", count=32, valid_count=8, test_count=11, seed=1)
    commands = joined(training(dataset, run), training(other, run, "--lr=0.5"))
    assert run_processes(GLOO_ON_LOOPBACK, 1, *commands) == [1, 1]
    assert capfd.readouterr().err.count("The processes differ in --lr, --data.") == 2
    assert not run.exists()


@pytest.mark.parametrize(
    ("host", "address", "listens_at"),
    [
        ("node0", "127.0.1.1", "[::]"),
        ("node0", "192.0.2.7", "node0"),
        ("localhost", "127.0.0.1", "localhost"),
        ("127.0.0.1", "127.0.0.1", "127.0.0.1"),
        ("[::1]", "::1", "[::1]"),
    ],
)
def test_the_coordinator_listens_where_it_can_be_reached(host, address, listens_at, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", (address, 0))])
    assert parallel.bind_address(f"{host}:1234") == f"{listens_at}:1234"
