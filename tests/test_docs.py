"""The Python in the README and the manual runs, a page at a time, against a model that always answers."""

import ast
import asyncio
import inspect
import re
import tomllib
from importlib import import_module

import pytest

from crewrt.cli import main
from tests.builders import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
async def test_the_code_on_a_page_runs(page, server, monkeypatch):
    server.script("A fine answer.")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "test")
    names = {"__name__": "docs"}

    for block in blocks(page):
        code = compile(block, f"<{page.name}>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if code.co_flags & inspect.CO_COROUTINE:
            await eval(code, names)
        else:
            await asyncio.to_thread(exec, code, names)

    assert any(getattr(value, "__module__", "").startswith("crewrt") for value in names.values())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def reference():
    """The names in the first column of each section."""
    sections = re.split(r"^## (.*)", (ROOT / "docs" / "reference.md").read_text("utf-8"), flags=re.MULTILINE)[1:]
    return {
        heading: set(re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|([^|]*)", text, re.MULTILINE))))
        for heading, text in zip(sections[::2], sections[1::2], strict=True)
    }


def public_names(name):
    module = import_module(name)
    own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == name]
    return set(getattr(module, "__all__", [key for key in own if not key.startswith("_")]))


def test_the_reference_lists_each_public_name_command_and_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    packages = [f"crewrt.{path.parent.name}" for path in (ROOT / "crewrt").glob("*/__init__.py")]
    modules = [name for name in packages if hasattr(import_module(name), "__all__")]
    modules += ["crewrt", "crewrt.errors", "crewrt.hooks", "crewrt.tracing"]

    assert reference() == {
        "Extras": set(project["optional-dependencies"]),
        "Commands": set(main.commands),
        **{name: public_names(name) for name in modules},
    }


def test_the_readme_lists_each_page():
    assert set(re.findall(r"^\| \[.*\]\(docs/(.*?)\)", PAGES[0].read_text("utf-8"), re.MULTILINE)) == {
        page.name for page in PAGES[1:]
    }
