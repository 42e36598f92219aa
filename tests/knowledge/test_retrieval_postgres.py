"""What only a database that many machines share must do. The other tests of retrieval run on it too."""

import asyncio
import traceback
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest

from crewrt import CrewrtError, Knowledge, Memory
from crewrt.errors import ConfigurationError
from crewrt.knowledge import TextFileKnowledgeSource
from crewrt.knowledge.index import Index
from crewrt.knowledge.store import Entry
from crewrt.testing import ScriptedLLM
from tests.builders import agent, python
from tests.knowledge.places import sql
from tests.services import free_port

WORKER = """import sys
from crewrt import Knowledge, Memory
from crewrt.knowledge import TextFileKnowledgeSource
address, file, name = sys.argv[1:]
for n in range(10): Memory(address).remember(f'cat {name} {n}')
source = TextFileKnowledgeSource(file, chunk_size=50, chunk_overlap=0)
knowledge = Knowledge([source], collection_name='c', path=address, embedder=lambda texts: [[1, 2]] * len(texts))
print({len(knowledge.query_sync('bees', 1000)) for _ in range(5)})"""


def pets(texts):
    return [[float("cat" in text or "kitten" in text), 0.1] for text in texts]


@asynccontextmanager
async def cutting(postgres, address, at, meanwhile):
    """An address whose connection breaks once, when the server has done the first statement that holds `at`."""
    cuts, relays = [], []

    async def relay(client_reader, client):
        server_reader, server = await asyncio.open_connection("127.0.0.1", postgres.port)
        relays.append((asyncio.current_task(), client))

        async def copy(reader, writer):
            with suppress(ConnectionError):
                while data := await reader.read(65536):
                    if writer is client and cuts == [client]:
                        await meanwhile()
                        break
                    if writer is server and at in data and not cuts:
                        cuts.append(client)
                    writer.write(data)
            writer.close()

        await asyncio.gather(copy(client_reader, server), copy(server_reader, client))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as proxy:
        yield address.replace(f":{postgres.port}/", f":{proxy.sockets[0].getsockname()[1]}/")
        for task, client in relays:
            client.close()
            await task
    assert cuts


async def test_workers_that_start_together_in_different_folders_end_with_one_copy(database, tmp_path):
    for name in "xyz":
        (tmp_path / name).mkdir()
        (tmp_path / name / "bees.txt").write_text("".join(f"Bees{' dance' * 6} {n}\n" for n in range(200)), "utf-8")

    results = await asyncio.gather(*(python("-c", WORKER, database, tmp_path / n / "bees.txt", n) for n in "xyz"))

    assert results == [(0, "{200}\n", "")] * 3
    assert len(await Memory(database).recall("cat", 100)) == 30
    counts = "SELECT count(*), count(DISTINCT embedder), max(entry) FROM crewrt.search_pgvectors"
    assert tuple((await sql(database, counts))[0]) == (200, 1, pytest.approx(215, abs=15))  # none was written twice


async def test_files_with_one_name_stay_apart_and_a_changed_one_is_replaced(address, tmp_path):
    files = [tmp_path / name / "notes.txt" for name in "ab"]
    for file in files:
        file.parent.mkdir()
        file.write_text(f"Bees of {file.parent.name}", "utf-8")
    knowledge = Knowledge([TextFileKnowledgeSource(files)], collection_name="c", path=address)
    assert {each.content for each in await knowledge.query("bees")} == {"Bees of a", "Bees of b"}

    files[0].write_text("Bees have moved", "utf-8")

    assert {each.content for each in await knowledge.query("bees")} == {"Bees have moved", "Bees of b"}


async def test_vectors_follow_another_workers_changes_with_and_without_pgvector(address):
    writer, reader = Memory(address), Memory(address, embedder=pets)
    await writer.remember("old cat")
    assert [record.content for record in await reader.recall("kitten")] == ["old cat"]

    writer.forget("old cat")
    await writer.remember("new cat")

    assert [record.content for record in await reader.recall("kitten")] == ["new cat"]
    [[in_bytes, extensions]] = await sql(
        address,
        "SELECT count(*), (SELECT count(*) FROM pg_extension WHERE extname = 'vector') FROM crewrt.search_vectors",
    )
    assert (in_bytes, extensions) == ((1, 0) if "//plain:" in address else (0, 1))


async def test_a_search_sees_one_whole_version_of_a_document_that_is_being_replaced(address):
    index, reader = Index(address), Index(address, pets)
    await index.put("s", "doc", [Entry("cat 0")] * 5, "0")
    writes = [index.put("s", "doc", [Entry(f"cat {n}")] * 5, str(n)) for n in range(1, 25)]

    async def watch():
        return [[hit.text for hit in await reader.search("s", "cat", limit=20)] for _ in range(5)]

    watched = await asyncio.gather(watch(), watch(), watch())
    await asyncio.gather(*writes)

    assert {(len(texts), len(set(texts))) for seen in watched for texts in seen} == {(5, 1)}


async def test_a_write_whose_reply_was_lost_is_not_made_again(postgres, address):
    other = Memory(address)

    async with cutting(postgres, address, b"COMMIT", lambda: other.forget("a secret")) as unreliable:
        record = await Memory(unreliable).remember("a secret")

    assert (record.content, await other.recall("secret")) == ("a secret", [])


async def test_a_write_that_was_cut_off_is_made_whole_from_an_iterator(postgres, address):
    async with cutting(postgres, address, b"second cat", lambda: asyncio.sleep(0)) as unreliable:
        await Index(unreliable).put("s", "doc", map(Entry, ["first cat", "second cat"]), "1")

    assert [hit.text for hit in await Index(address).entries("s")] == ["first cat", "second cat"]


async def test_the_password_is_in_no_repr_error_log_or_journal(database, checkpoint, tmp_path, caplog, heard):
    memory, knowledge = Memory(database), Knowledge(collection_name="c", path=database)
    worker = agent(ScriptedLLM(["done"]), memory=memory, knowledge=knowledge, checkpoint=checkpoint)
    await worker.kickoff("Hi")
    shown = [repr(worker), repr(vars(memory)), repr(vars(knowledge))]

    for wrong in (f"{database}_missing", f"postgresql://test:hunter2@127.0.0.1:{free_port()}/test"):
        with pytest.raises(CrewrtError, match=r"test@127\.0\.0\.1"):
            await Memory(wrong).remember("tea")
        with pytest.raises(CrewrtError) as caught:
            await agent(ScriptedLLM([]), memory=Memory(wrong), checkpoint=checkpoint).kickoff("Hi")
        shown += traceback.format_exception(caught.value)

    assert "was not stored" in caplog.text
    assert "hunter2" not in str([shown, caplog.text, heard])
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    "given", [Path("postgresql://u:secret@127.0.0.1/d"), "postgresql+asyncpg://u:secret@127.0.0.1"]
)
def test_what_is_nearly_an_address_is_not_taken_for_a_file(given):
    with pytest.raises(ConfigurationError, match="starts with postgresql://"):
        Memory(given)


async def test_a_file_needs_no_driver():
    code = "import sys, crewrt; crewrt.Memory('m.db').remember('tea'); print('asyncpg' in sys.modules)"

    assert await python("-c", code) == (0, "False\n", "")
