"""Every Python example in the README and the docs runs, and its assertions hold."""

import ast
import re
from pathlib import Path

import jax
import pytest

from tests.nnx import import_nnx

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def examples(page):
    """Returns the page's Python blocks as one script, with each line where the page has it."""
    text, script = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    return script


PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))] if examples(page)
]
CURRENT = [pytest.param(p, marks=[pytest.mark.slow] * ("hrm" in examples(p))) for p in PAGES]


@pytest.fixture
def as_a_user(tmp_path, monkeypatch):
    """An empty folder and JAX's default promotion rules. A page may turn on 64-bit mode."""
    monkeypatch.chdir(tmp_path)
    x64 = jax.config.jax_enable_x64
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
    jax.config.update("jax_enable_x64", x64)


@pytest.mark.parametrize("page", CURRENT, ids=lambda page: str(page.relative_to(ROOT)))
def test_examples_run(page, as_a_user):
    script = ast.parse(examples(page), page)
    assert any(isinstance(node, ast.Assert) for node in ast.walk(script)), "It checks nothing."
    names = {"__name__": "__main__"}
    for statement in script.body:
        if "nnx" in ast.unparse(statement):
            import_nnx()
        exec(compile(ast.Module([statement], []), page, "exec"), names)


def test_blocks_are_found_at_their_lines(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Text\n```python\na = 1\n```\n```sh\nls\n```\n```python\nassert a\n```\n")
    assert examples(page) == "\n\na = 1\n\n\n\n\n\nassert a\n"
    assert ROOT / "README.md" in PAGES


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("[a-z]*/README.md"), *ROOT.glob("docs/**/*.md")]
    links = [
        (page, (page.parent / path if path else page), anchor)
        for page in pages
        for path, anchor in re.findall(r"\]\((?!http)([^#)]*)#?(.*?)\)", page.read_text("utf-8"))
    ]
    assert len(links) > 50
    assert [link for link in links if not link[1].exists()] == []
    assert [link for link in links if link[2] and link[2] not in anchors(link[1])] == []
