import asyncio
import os

import pytest

from crewrt.testing import ScriptedLLM, ToolCall
from crewrt.tools import DirectoryReadTool, FileReadTool, FileWriterTool, ToolError, file_tools
from tests.builders import agent, crew, tool_results


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "work"
    (folder / "sub").mkdir(parents=True)
    (folder / "sub" / "notes.txt").write_text("one\ntwo\nthree\n", encoding="utf-8")
    (folder / ".env").write_text("private", encoding="utf-8")
    (tmp_path / "outside.txt").write_text("private", encoding="utf-8")
    for name, target in {"up": tmp_path, "out": tmp_path / "outside.txt", "env": ".env", "loop": "loop"}.items():
        (folder / name).symlink_to(target)
    return folder


def test_write_list_and_read(folder):
    read, listing, write = file_tools(folder)

    write.run(filename="b.txt", directory="new/deep", content="café")

    assert [line for line in listing.run().splitlines() if line != "loop"] == ["new/deep/b.txt", "sub/notes.txt"]
    assert read.run("new/deep/b.txt") == "café"
    assert read.run(str(folder / "sub/notes.txt"), start_line=2, line_count=1) == "two\n"
    assert [tool.idempotent for tool in (read, listing, write)] == [True, True, False]
    assert [tool.name for tool in file_tools(folder, read_only=True)] == ["read_file", "list_files"]


@pytest.mark.parametrize(
    "path",
    [
        "../outside.txt",
        "sub/../../outside.txt",
        "up/outside.txt",
        "out",
        "{tmp}/outside.txt",
        "../work2/a",
        "loop/../out",
        ".env",
        "env",
        "sub/../.env",
        ".git/hooks/a",
        "a\x00",
    ],
)
def test_the_model_cannot_leave_the_folder_or_reach_hidden_files(folder, tmp_path, path):
    read, listing, write = file_tools(folder)
    path = path.format(tmp=tmp_path)

    for call in (lambda: read.run(path), lambda: listing.run(path), lambda: write.run(path, "x", overwrite=True)):
        with pytest.raises(ToolError, match=r"is outside|is hidden|null"):
            call()

    assert (
        (tmp_path / "outside.txt").read_text(encoding="utf-8")
        == (folder / ".env").read_text(encoding="utf-8")
        == "private"
    )


def test_hidden_files_can_be_allowed(folder):
    assert FileReadTool(base_dir=folder, allow_hidden=True).run(".env") == "private"


def test_the_developers_paths_may_be_anywhere(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder / "sub")
    read = FileReadTool(file_path=str(tmp_path / "outside.txt"))

    assert read.run() == read.run(file_path=str(tmp_path / "outside.txt")) == "private"
    assert read.run(file_path="notes.txt").startswith("one")
    assert f"{tmp_path}/outside.txt" in DirectoryReadTool(directory=str(tmp_path)).run().splitlines()
    with pytest.raises(ToolError, match="outside"):
        read.run(file_path=str(folder / ".env"))


def test_replacing_must_be_asked_for_and_keeps_the_mode(folder):
    file, write = folder / "sub" / "notes.txt", FileWriterTool(base_dir=folder)
    file.chmod(0o600)
    with pytest.raises(ToolError, match="exists already"):
        write.run("sub/notes.txt", "new")

    with file.open(encoding="utf-8") as reader:
        write.run("sub/notes.txt", "new", overwrite="True")
        assert reader.read() == "one\ntwo\nthree\n"

    assert (file.read_text(encoding="utf-8"), file.stat().st_mode & 0o777) == ("new", 0o600)
    assert os.listdir(file.parent) == ["notes.txt"]


async def test_of_writers_at_once_one_creates_the_file(tmp_path):
    calls = [FileWriterTool().arun("a.txt", str(number)) for number in range(8)]

    results = await asyncio.gather(*calls, return_exceptions=True)

    winners = [str(number) for number, result in enumerate(results) if isinstance(result, str)]
    assert winners == [(tmp_path / "a.txt").read_text(encoding="utf-8")]


def test_limits(folder):
    (folder / "a").touch()

    with pytest.raises(ToolError, match="over the limit"):
        FileReadTool(base_dir=folder, max_bytes=3).run("sub/notes.txt")
    with pytest.raises(ToolError, match="over the limit"):
        FileWriterTool(base_dir=folder, max_bytes=3).run("b", "éé")
    assert DirectoryReadTool(base_dir=folder, max_entries=1).run() == "a\n[There are more than these 1 files.]"


@pytest.mark.parametrize(("name", "message"), [("pipe", "no file"), ("sub", "no file"), ("image", "not text")])
def test_only_text_files_are_read(folder, name, message):
    os.mkfifo(folder / "pipe")
    (folder / "image").write_bytes(b"\x89PNG")

    with pytest.raises(ToolError, match=message):
        FileReadTool(base_dir=folder).run(name)


async def test_a_crews_cache_neither_skips_a_write_nor_serves_a_stale_read(folder):
    def write(content):
        return ToolCall("write_file", {"filename": "a.txt", "content": content, "overwrite": True})

    read = ToolCall("read_file", {"file_path": "a.txt"})
    llm = ScriptedLLM([write("one"), read, write("two"), read, write("one"), "done"])

    await crew(agent(llm, *file_tools(folder)), cache=True).kickoff()

    assert tool_results(llm.requests[-1].messages)[1::2] == ["one", "two"]
    assert (folder / "a.txt").read_text("utf-8") == "one"


@pytest.mark.parametrize("name", ["notes.txt", "json.py"])
def test_a_writer_with_no_folder_of_its_own_replaces_nothing_and_writes_no_code(tmp_path, name):
    (tmp_path / "notes.txt").write_text("mine", "utf-8")

    with pytest.raises(ToolError, match="no base_dir"):
        FileWriterTool().run(name, "new", overwrite=True)
    assert [path.read_text("utf-8") for path in tmp_path.iterdir()] == ["mine"]

    FileWriterTool(base_dir=".").run(name, "new", overwrite=True)
    assert (tmp_path / name).read_text("utf-8") == "new"
