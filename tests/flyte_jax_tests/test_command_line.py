"""`python -m flyte_jax convert`, `restore` and `inspect`."""

import os
import pkgutil
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import flyte_jax as fj
from flyte_jax.__main__ import main
from tests.flyte_jax_tests.storage_helpers import (
    VERSION_1,
    assert_identical,
    normal,
    read_raw,
    rewrite_manifest,
    write_raw,
)

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
CHECKPOINT = {
    "single": normal(300, 301),  # More than one chunk, and not a whole number of them.
    "double": normal(5, dtype=np.float64),
    "half": normal(5, dtype=np.float16),
    "brain": normal(5, dtype=jnp.bfloat16),
    "ids": np.array([2**53 + 1]),
    "mask": np.array([True, False]),
    "phase": np.complex64([1j]),
}


@pytest.fixture(autouse=True)
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file(CHECKPOINT, "in", {"format": "pt"})


@pytest.fixture
def run(capsys):
    """Runs a command, and returns the cells of each line of its report under the first cell."""

    def run(command):
        main(command.split())
        lines = (re.split(" {2,}", line) for line in capsys.readouterr().out.splitlines())
        return {name: cells for name, *cells in lines}

    return run


def files():
    return {path: path.read_bytes() for path in Path().iterdir()}


def assert_refused(command, message):
    """Expects a one-line message in place of a traceback, and no file changed."""
    before = files()
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        main(command.split())
    chex.assert_equal(files(), before)


@pytest.mark.parametrize(
    ("format", "wider"),
    [
        ("flyte16", ["single", "double"]),
        ("flyte24", ["single", "double"]),
        ("flyte40", ["double"]),
        ("flyte48", ["double"]),
        ("flyte56", ["double"]),
    ],
)
def test_only_wider_floats_are_rounded_and_restore_keeps_their_type(run, format, wider):
    run(f"convert in out --format={format}")
    run("restore out back")
    with jax.enable_x64(True):
        flytes = {name: fj.encode(CHECKPOINT[name], format) for name in wider}
        rounded = {
            name: np.array(fj.decode(flytes[name]), CHECKPOINT[name].dtype) for name in wider
        }
    assert_identical(fj.load("out"), CHECKPOINT | flytes)
    assert_identical(load_file("back"), CHECKPOINT | rounded)
    chex.assert_equal(read_raw(Path("back"))[0]["__metadata__"], {"format": "pt"})


def test_8_bit_floats_pass_through_untouched(run):
    small = {name: normal(7, dtype=name) for name in ("float8_e4m3fn", "float8_e5m2")}
    save_file(small | {"ids": np.arange(3), "mask": np.array([True])}, "in")
    run("convert in out")
    run("restore out back")
    assert_identical({name: fj.load("out")[name] for name in small}, small)
    chex.assert_equal(Path("back").read_bytes(), Path("in").read_bytes())


def test_every_command_reports_sizes_and_worst_errors(run):
    w = np.zeros(100_000, np.float32)
    w[:3] = np.nan, np.inf, 1024 + 2**-8  # The worst absolute error, in the first chunk.
    w[-1] = 1 + 2**-16  # The worst relative error, in the last.
    save_file({"w": w, "ids": np.arange(3), "one": np.ones((), "f"), "none": w[:0]}, "in")
    expected = {
        "w": ["[100000]", "float32", "400,000", "flyte24", "300,000", "3.91e-03", "1.53e-05"],
        "ids": ["[3]", "int64", "24", "int64", "24", "-", "-"],
        "one": ["[]", "float32", "4", "float32", "4", "-", "-"],
        "none": ["[0]", "float32", "0", "flyte24", "0", "0.00e+00", "0.00e+00"],
        "total": ["400,028", "75.0%", "300,028", "3.91e-03", "1.53e-05"],
    }
    for command in "inspect in", "convert in out", "inspect out", "restore out back":
        report = run(command)
        chex.assert_equal({name: report[name] for name in expected}, expected)


def test_inspect_says_which_kind_of_file_it_read_and_writes_nothing(run):
    run("convert in out")
    before = files()
    assert "as if converted to flyte16" in list(run("inspect in --format flyte16"))[-1]
    assert "All checksums match." in run("inspect out")
    chex.assert_equal(files(), before)


def test_progress_goes_to_standard_error(capsys):
    for command in "convert in out", "inspect out", "restore out back":
        main(command.split())
        out, err = capsys.readouterr()
        assert "%|" in err
        assert "%|" not in out


def test_a_tensor_that_would_overflow_is_left_alone(run):
    tensors = {"mask": np.float32([0, np.finfo(np.float32).min]), "huge": np.array([1e300])}
    save_file(tensors, "in")
    report = run("convert in out")
    assert "mask stays float32: a finite value would round to infinity." in report
    assert re.match("Nothing was converted: .* would overflow", list(report)[-1])
    assert_identical(fj.load("out"), tensors)


def test_converting_nothing_is_said(run):
    assert not any("Nothing" in line for line in run("convert in wide"))
    save_file({"brain": CHECKPOINT["brain"], "ids": CHECKPOINT["ids"]}, "in")
    reason = "converted: no tensor holds floats wider than flyte24's 3 bytes."
    assert f"Nothing was {reason}" in run("convert in out")
    assert f"Nothing would be {reason}" in run("inspect in")


def test_the_console_scripts_name_functions():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["scripts"].keys() == {"flyte-jax", "hrm"}
    assert all(callable(pkgutil.resolve_name(entry)) for entry in project["scripts"].values())


@pytest.mark.parametrize("command", ["convert", "restore", "inspect", "tune"])
def test_each_flag_s_help_is_a_sentence(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    with pytest.raises(SystemExit):
        main([command, "--help"])
    helps = re.findall(r"^  (?:--|IN|OUT).*?\s{2,}(.+)", capsys.readouterr().out, re.MULTILINE)
    assert len(helps) >= 3
    assert [text for text in helps if not re.fullmatch(r"[A-Z]\w+ .+\.", text)] == []


def test_the_version_is_printed(capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["--version"])
    assert capsys.readouterr().out == f"flyte-jax {fj.__version__}\n"


def test_an_empty_checkpoint_round_trips(run):
    save_file({}, "in")
    run("convert in out")
    run("restore out back")
    chex.assert_equal(load_file("back"), {})


def test_names_are_kept_in_files_and_escaped_on_the_terminal(run):
    tensors = dict.fromkeys(["\x1b[2J\n", "重み", "a/b.c", "", "flyte_jax"], np.ones(1, "f"))
    save_file(tensors, "in")
    assert {r"\x1b[2J\n", "重み"} <= run("convert in out").keys()
    run("restore out back")
    assert_identical(load_file("back"), tensors)


def test_restore_flattens_a_saved_tree(run):
    w = fj.encode(normal(4, 3), fj.flyte24)
    fj.save("tree", {"layers": [{"w": w}], "key": jax.random.key(5), "step": 7, "name": "é"})
    run("restore tree back")
    assert_identical(load_file("back"), {"layers.0.w": fj.decode(w), "key": np.uint32([0, 5])})
    chex.assert_equal(read_raw(Path("back"))[0]["__metadata__"], {"step": "7", "name": "é"})


def test_version_1_files_can_be_inspected_and_restored(run):
    Path("saved").write_bytes(VERSION_1.read_bytes())
    Path("old").write_bytes(VERSION_1.with_stem("version_1_converted").read_bytes())
    chex.assert_equal(run("inspect saved")["matrix"][:4], ["[2, 3]", "float32", "24", "flyte24"])
    chex.assert_equal(run("restore old back")["w"][-2:], ["9.54e-07", "9.54e-07"])
    assert_identical(load_file("back"), {"w": np.array([1.0, -2.5]), "ids": np.arange(2)})
    chex.assert_equal(read_raw(Path("back"))[0]["__metadata__"], {"format": "pt"})


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"a.b": normal(1), "a": {"b": normal(1)}}, "'a.b' is reserved or repeated"),
        ({"__metadata__": normal(1)}, "'__metadata__' is reserved"),
        ({"flyte_jax": "0.1"}, "'flyte_jax' is reserved"),
        ({"\udcff": normal(1)}, "UTF-8"),
        ({"q": np.ones(1, jnp.int4)}, "'q' has type int4.*fj.load"),
    ],
)
def test_restore_refuses_what_a_flat_file_cannot_hold(tree, message):
    fj.save("tree", tree)
    assert_refused("restore tree back", message)


@pytest.mark.parametrize("command", ["convert", "restore"])
@pytest.mark.parametrize("target", ["in", "./in", "soft", "hard"])
def test_the_input_is_never_overwritten(command, target):
    Path("soft").symlink_to("in")
    Path("hard").hardlink_to("in")
    assert_refused(f"{command} in {target} --overwrite", "is the input file")


def test_another_file_is_overwritten_only_on_request(run):
    run("convert in out")
    assert_refused("restore out in", "in exists.*--overwrite")
    assert_refused("convert in out", "out exists.*--overwrite")
    run("convert in out --format=flyte16 --overwrite")
    chex.assert_equal(fj.load("out")["single"].format, fj.flyte16)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("convert missing out", "No such file.*missing"),
        ("convert in missing/out", "no folder"),
        ("convert in .", "is a folder"),
        ("inspect .", "is a folder"),
        ("restore in out", "ordinary safetensors file"),
        ("convert tree out", "flyte-jax file already"),
        ("convert cut out", "cut is truncated"),
        ("inspect damaged", "tensor '/w' does not match its checksum"),
        ("restore damaged out", "tensor '/w' does not match its checksum"),
    ],
)
def test_a_mistake_gets_a_message(command, message):
    fj.save("tree", {"w": normal(4)})
    Path("damaged").write_bytes(Path("tree").read_bytes()[:-4] + bytes(4))
    Path("cut").write_bytes(Path("in").read_bytes()[:-1])
    assert_refused(command, message)


@pytest.mark.parametrize(
    ("dtype", "shape", "size", "message"),
    [("F4", [2], 1, "packed type F4"), ("F32", [0, 2**62], 0, "impossible shape")],
)
def test_a_tensor_that_numpy_cannot_hold_is_named(dtype, shape, size, message):
    tensor = {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}
    write_raw(Path("in"), {"q": tensor}, bytes(size))
    assert_refused("convert in out", f"'q'.*{message}")


@pytest.mark.parametrize(
    "origin", [[], {"metadata": {"a": 1}, "rounded": {}}, {"metadata": {}, "rounded": {"w": 1}}]
)
def test_an_invalid_record_of_the_original_is_corrupt(origin):
    fj.save("tree", {"w": normal(4)})
    rewrite_manifest(Path("tree"), origin=origin)
    assert_refused("restore tree back", "corrupt: its record")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "convert,restore,inspect"),
        ("convert in", "required: OUT"),
        ("convert in out --format=flyte32", "flyte32.*flyte24"),
        ("restore in out --format=flyte16", "unrecognized arguments: --format"),
    ],
)
def test_wrong_arguments_get_the_usage(capsys, command, message):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(command.split())
    assert re.search(message, capsys.readouterr().err)


def test_the_module_runs_and_is_quiet_when_its_reader_leaves():
    command = [sys.executable, "-m", "flyte_jax", "convert", "in", "out"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=pipe, stderr=pipe) as process:
        process.stdout.close()
        assert b"Error" not in process.stderr.read()
    chex.assert_equal((process.returncode, fj.load("out").keys()), (0, CHECKPOINT.keys()))


# Prints how far each command raises the resident memory, once a small file has warmed the runtime.
MEASURE = r"""
import contextlib, io, pathlib, re, sys
from flyte_jax.__main__ import main

def peak():
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])

for command in sys.argv[1:]:
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = peak()
    with contextlib.redirect_stdout(io.StringIO()):
        main(command.split())
    print(peak() - before)
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="needs Linux's counters")
@pytest.mark.slow
def test_peak_memory_is_near_one_tensor():
    tensor = np.ones(2**23, np.float32)
    save_file(dict.fromkeys("abcd", tensor), "big")
    warm_up = ["convert in out", "restore out back"]
    commands = ["convert big small", "restore small again", "inspect big", "inspect small"]
    printed = subprocess.check_output(
        [sys.executable, "-c", MEASURE, *warm_up, *commands],
        # Otherwise malloc keeps a freed plane, and the next command seems to need nothing.
        env=ENVIRONMENT | {"JAX_PLATFORMS": "cpu", "MALLOC_MMAP_THRESHOLD_": str(2**20)},
    )
    growth = map(int, printed.split()[len(warm_up) :])
    for name in "big", "small", "again":
        os.remove(name)
    for grown, tensors in zip(growth, [1, 2, 1, 1], strict=True):  # `restore` holds both forms.
        chex.assert_scalar_in(grown, tensor.nbytes // 2, tensors * tensor.nbytes)
