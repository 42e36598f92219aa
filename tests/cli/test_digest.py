import asyncio
import os
import shlex
import sys
from contextlib import suppress

import pytest

from crewrt.documents import TEMPLATES, DocumentError, FileLoader
from tests.builders import python, spawn
from tests.documents.pdfs import SCAN, write_pdf
from tests.model_server import KEY, failure

BY_LINE = ("notes.txt", "--model", "openai/test", "--by", "lines", "--size", "1", "--concurrency", "1")


@pytest.fixture
def digest(server, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("one\ntwo\nthree\n", "utf-8")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    return lambda *arguments: python("-m", "crewrt", "digest", *arguments)


async def test_a_failed_digest_prints_a_command_that_continues_it(digest, server):
    server.script("A", "B", failure(400), "C", "All three")

    code, out, err = await digest(*BY_LINE, "--template", "minutes")
    assert (code, out) == (1, "")
    code, out, err = await digest(*shlex.split(err.splitlines()[-1])[2:])

    assert (code, out, len(server.requests)) == (0, "All three\n", 5), err
    assert TEMPLATES["minutes"].reduce in server.requests[-1]["messages"][-1]["content"]


async def test_each_prints_every_digest_with_its_place(digest, server, tmp_path):
    server.script("A", "B", "C")

    result = await digest(*BY_LINE, "--each", "--prompt", "Shorten.", "--quiet", "--no-checkpoint")

    assert result == (0, "[line 1]\nA\n\n[line 2]\nB\n\n[line 3]\nC\n", "")
    assert server.requests[0]["messages"][-1]["content"].endswith("Shorten.")
    assert not (tmp_path / ".checkpoints").exists()


async def test_a_scanned_pdf_is_refused_before_any_call(digest, server, tmp_path):
    code, out, err = await digest(write_pdf(tmp_path / "a.pdf", SCAN), "--model", "openai/test")

    assert (code, out, server.requests) == (1, "", [])
    assert "scanned" in err
    assert "Traceback" not in err


async def test_a_picture_cover_is_skipped_only_on_request(digest, server, tmp_path):
    server.script("Bees.")
    command = write_pdf(tmp_path / "a.pdf", SCAN, "Bees fly."), "--model", "openai/test"

    code, _, err = await digest(*command)

    assert (code, "--skip-picture-pages" in err) == (1, True)
    assert (await digest(*command, "--skip-picture-pages"))[:2] == (0, "Bees.\n")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
async def test_a_terminal_shows_progress(digest, server):
    server.script("A")
    screen, terminal = os.openpty()
    command = (sys.executable, "-m", "crewrt", "digest", *BY_LINE)
    process = await asyncio.create_subprocess_exec(
        *command, stdout=asyncio.subprocess.PIPE, stderr=terminal, env={**os.environ, "TERM": "xterm"}
    )
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while more := await asyncio.to_thread(os.read, screen, 4096):
            shown += more
    os.close(screen)

    assert (await process.communicate())[0] == b"A\n"
    assert b"3/3" in shown


async def test_the_printed_command_has_no_password(digest, server, database):
    server.script(failure(400))

    code, _, err = await digest(*BY_LINE, "--store", database)

    assert (code, "--store postgresql://test@" in err, "hunter2" in err, "hunter2" in database) == (
        1,
        True,
        False,
        True,
    )


@pytest.mark.parametrize("file", ["-", *["/dev/stdin"] * (sys.platform == "linux")])
async def test_piped_text_is_digested(digest, server, file):
    server.script("Bees.")
    process = await spawn("-m", "crewrt", "digest", file, "--model", "openai/test")

    out, _ = await process.communicate("\ufeffBees fly.\r\n".encode())

    assert (process.returncode, out) == (0, b"Bees.\n")
    assert "Bees fly." in server.requests[0]["messages"][-1]["content"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a named pipe")
def test_a_loader_refuses_a_pipe_in_place_of_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")

    with pytest.raises(DocumentError, match="read only once"):
        next(FileLoader(tmp_path / "pipe").chunks())
