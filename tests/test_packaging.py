"""What a user gets from an install, and what importing it costs."""

import shutil
import subprocess
import sys
import zipfile

from tests.builders import ROOT, python

PROGRAM = """
import sys
from crewrt import LLM, Agent, Crew, Task
agent = Agent(role="Helper", llm=LLM("vllm/m", base_url=sys.argv[1]))
print(Crew(tasks=[Task(description="Go", agent=agent)]).kickoff_sync().raw)
"""


async def test_the_wheel_holds_the_whole_tree_and_runs_outside_it(tmp_path, server):
    source = tmp_path / "source"
    for name in ("crewrt", "providers", "tools"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    expected = {
        f"{'' if folder == 'crewrt' else 'crewrt/'}{path.relative_to(source)}"
        for folder in ("crewrt", "providers", "tools")
        for path in (source / folder).rglob("*")
        if path.is_file()
    }

    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)

    [wheel] = (source / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info" not in name} == expected
        archive.extractall(tmp_path / "site")
    server.script("installed")
    where = "\nimport crewrt.providers.http as http; print(http.__file__)"
    _, out, err = await python("-c", PROGRAM + where, server.url, PYTHONPATH=str(tmp_path / "site"))
    assert (out.split(), err) == (["installed", str(tmp_path / "site/crewrt/providers/http.py")], "")


async def loaded_by(program, *arguments):
    code, out, err = await python("-X", "dev", "-c", f"{program}\nimport sys; print(*sys.modules)", *arguments)
    assert (code, err) == (0, "")
    return {name.partition(".")[0] for name in out.split()}


async def test_imports_stay_within_their_budget(server):
    server.script("ok")
    optional = {"structlog", "aiosqlite", "filelock", "click", "numpy", "xllamacpp", "docstring_parser"}
    assert not await loaded_by("import crewrt") & {*optional, "pydantic", "aiohttp", "asyncio"}
    assert not await loaded_by("from crewrt import Agent, Crew, Task") & {*optional, "aiohttp"}
    assert not await loaded_by(PROGRAM, server.url) & optional


async def test_the_only_connection_is_to_the_configured_endpoint(server):
    watch = """
import sys
def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo"):
        print(arguments[1])
sys.addaudithook(watch)
"""
    server.script("ok")
    _, out, _ = await python("-c", watch + PROGRAM, server.url)
    assert out.splitlines() == [f"('127.0.0.1', {server.url.split(':')[2].removesuffix('/v1')})", "ok"]
