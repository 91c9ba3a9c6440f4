"""`lift` enters linear solves, and reads a flyte matrix there as it is stored."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.sparse import linalg

import flyte_jax as fj
from tests.flyte_jax_tests.test_choice import typed
from tests.products import error, operand, stored


def system(kind, n=48):
    _, x = operand((n, n), "float32")
    plain = "float32" if kind == "flyte24" else "float64"
    return stored(x @ x.T / n + 2 * np.eye(n), kind), operand((n,), plain, seed=1)


@pytest.mark.parametrize("solver", [linalg.cg, linalg.bicgstab])
def test_a_solver_reads_the_flyte_and_solves(x64, solver):
    (a, x), (b, y) = system("flyte40")

    def solve(a, b):
        return solver(lambda v: a @ v, b, tol=1e-13)[0]

    (weight,) = fj.explain_lift(solve, a, b).weights
    assert (weight.decoded, weight.copied) == ((), ())
    assert weight.products >= 2
    assert error(jax.jit(fj.lift(solve))(a, b), np.linalg.solve(x, y)) < 1e-11


@pytest.mark.parametrize("inside", [False, True], ids=["grad outside", "grad inside"])
@pytest.mark.parametrize("solve", [lambda a, b: linalg.cg(a, b, tol=1e-7)[0], jnp.linalg.solve])
def test_gradients_through_a_solve(inside, solve):
    (a, x), (b, y) = system("flyte24")

    def total(a, b):
        return solve(a, b).sum()

    grad = fj.lift(jax.grad(total, (0, 1))) if inside else fj.grad(fj.lift(total), (0, 1))
    by_a, by_b = jax.jit(grad)(a, b)
    adjoint = np.linalg.solve(x.T, np.ones(len(y)))
    assert error(by_b, adjoint) < 1e-5
    assert error(by_a, -np.outer(adjoint, np.linalg.solve(x, y))) < 1e-5


def test_vmap_over_right_hand_sides():
    ((a, x), _), (b, y) = system("flyte24"), operand((3, 48), "float32")
    solve = fj.lift(lambda a, b: linalg.cg(a, b, tol=1e-7)[0])
    assert error(jax.vmap(solve, (None, 0))(a, b), np.linalg.solve(x, y.T).T) < 1e-5


def test_conjugate_gradients_make_no_copy_of_the_matrix(x64):
    a, b = typed(4096, 4096, kind="flyte40"), typed(4096, kind="float64")
    compiled = jax.jit(fj.lift(lambda a, b: linalg.cg(a, b)[0])).lower(a, b).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < a.nbytes / 4
