import asyncio
import shutil
import sqlite3
import stat
import threading
from contextlib import closing

import pytest

from crewrt import CrewrtError, Memory
from crewrt.errors import ConfigurationError
from crewrt.knowledge.index import Index
from crewrt.knowledge.store import Entry
from tests.builders import ROOT, python

TEXTS = [
    "The café serves crème brûlée",
    "東京は日本の首都です",
    "北京是中国的首都",
    "서울은 한국의 수도입니다",
    "Москва стоит на реке",
    "दिल्ली भारत की राजधानी है",
    "Refunds are processed within days",
    "To be or not to be",
    "Die Straße in Łódź",
]


async def found(index, question, scope="s", **options):
    return [hit.text for hit in await index.search(scope, question, **options)]


def by_topic(texts):
    return [[any(word in text for word in words) for words in (("cat", "kitten"), ("car", "truck"))] for text in texts]


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("CAFE creme", 0),
        ("cafe\u0301", 0),
        ("日本の首都はどこ？", 1),
        ("中国", 2),
        ("서울", 3),
        ("москва?", 4),
        ("भारत", 5),
        ("How is a refund processing?", 6),
        ('"refunds', 6),
        ("NOT refunds", 6),
        ("words: refunds* AND (x OR -y) NEAR/2 ^z {a}'; --\x00\ud800", 6),
        ("to be or not to be", 7),
        ("strasse lodz", 8),
    ],
)
async def test_a_question_is_words_and_never_syntax(question, answer, place):
    index = Index(place)
    await index.put("s", "doc", map(Entry, TEXTS), "1")

    assert TEXTS[answer] in await found(index, question, limit=2)


@pytest.mark.parametrize("question", ["", "  ", '"', "*", "()", "zebra", "What is the zebra?"])
async def test_no_telling_word_in_common_finds_nothing(question, place):
    index = Index(place)
    await index.put("s", "doc", map(Entry, TEXTS), "1")

    assert await found(index, question) == []


@pytest.mark.parametrize("embedder", [None, by_topic])
async def test_scope_and_tags_apply_before_ranking(embedder, path):
    index = Index(path, embedder=embedder)
    await index.put("s", "old", [Entry("a cat among many other words", tags=["rare", "pets"])], "1")
    await index.put("s", "new", [Entry("cat cat", tags=["pets"])] * 3000, "1")
    await index.put("other", "doc", [Entry("cat", tags=["rare", "pets"])] * 100, "1")

    assert await found(index, "cat", tags=["rare", "pets"]) == ["a cat among many other words"]
    assert await found(index, "cat", "other", limit=2) == ["cat", "cat"]
    assert await found(index, "cat", "nobody") == []


@pytest.mark.parametrize(
    "text",
    ["nul\x00byte", "a & !b | (c <-> d):* 'e' \\", "x" * 100_000, " ".join(f"word{n}" for n in range(120_000))],
    ids=["nul", "operators", "long word", "long text"],
)
async def test_any_text_can_be_content_question_and_name(text, place):
    index, name = Index(place), text[:20_000]
    await index.put(name, name, [Entry(text, {"note": name}, [name]), Entry("?!")], name)

    [hit] = await index.search(name, text, tags=[name])

    assert (hit.key, hit.text, hit.data) == (name, text, {"note": name})
    assert await index.digests(name) == {name: name}


async def test_an_update_puts_and_removes_together(place):
    index = Index(place)
    await index.update("s", {key: ([Entry(f"{key} 1"), Entry(f"{key} 2")], "1") for key in ("b", "gone", "a")})

    await index.update("s", {"a": ([Entry("same digest")], "1"), "B": ([Entry("new")], "2")}, ["gone"])

    assert [hit.text for hit in await index.entries("s")] == ["new", "a 1", "a 2", "b 1", "b 2"]


async def test_common_words_still_count_in_a_large_index(place):
    index = Index(place)
    await index.put("s", "first", map(Entry, ["red blue", "blue zebra", "zebra pad"]), "1")
    await index.put("s", "rest", map(Entry, ["red pad", "blue pad", "other pad"] * 2000), "1")

    assert (await found(index, "red blue"))[0] == "red blue"
    assert (await found(index, "blue zebra"))[:2] == ["blue zebra", "zebra pad"]
    assert len(await found(index, "pad", limit=2000)) == 2000


async def test_a_document_is_replaced_whole_or_not_at_all(path):
    def broken():
        yield Entry("new kitten")
        raise OSError("disk")

    index = Index(path, embedder=by_topic)
    await index.put("s", "doc", [Entry("old cat")], "1")
    with pytest.raises(OSError, match="disk"):
        await index.put("s", "doc", broken(), "2")
    assert await found(index, "kitten") == ["old cat"]

    await index.put("s", "doc", [Entry("a truck")], "2")

    assert (await found(index, "kitten"), await found(index, "car")) == ([], ["a truck"])


async def test_a_changed_embedder_embeds_anew_and_an_unchanged_one_does_not(path):
    seen = []

    def model(order):
        def embed(texts):
            seen.extend(texts)
            return [[*vector, 0.1 * order][::order] for vector in by_topic(texts)]

        return embed

    await Index(path).put("s", "doc", [Entry("a cat"), Entry("a truck")], "1")

    for order, times in ((1, 1), (1, 1), (-1, 2)):
        assert await found(Index(path, model(order)), "kitten") == ["a cat"]
        assert seen.count("a cat") == times


@pytest.mark.parametrize("reply", [[], [[1.0], [2.0]], [[float("nan")]], "text", None])
async def test_a_broken_embedder_is_named(reply):
    with pytest.raises(ConfigurationError, match="one list of finite numbers"):
        await Index(embedder=lambda texts: reply).search("s", "cat")


async def test_several_loops_share_an_index_and_embed_each_entry_once(path):
    seen, threads = [], set()

    def embed(texts):
        seen.extend(texts)
        threads.add(threading.current_thread())
        return by_topic(texts)

    memory = Memory(path, embedder=embed)

    async def work(number):
        await memory.remember(f"cat {number}")
        return [record.content for record in await memory.recall("kitten", 20)]

    results = await asyncio.gather(work(8), *(asyncio.to_thread(asyncio.run, work(number)) for number in range(8)))

    assert all(f"cat {number}" in result for number, result in zip([8, *range(8)], results, strict=True))
    assert sorted(text for text in seen if text.startswith("cat")) == [f"cat {number}" for number in range(9)]
    assert threading.current_thread() not in threads


async def test_several_processes_share_a_private_file(tmp_path):
    path = tmp_path / "new" / "memory.db"
    code = (
        "import sys, crewrt\nm = crewrt.Memory(sys.argv[1])\nfor n in range(20): m.remember(f'cat {sys.argv[2]} {n}')"
    )

    results = await asyncio.gather(*(python("-c", code, path, name) for name in "xyz"))

    assert results == [(0, "", "")] * 3
    memory = Memory(path)
    assert len(await memory.recall("cat", 100)) == 60
    assert {stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()} == {0o600}


@pytest.mark.parametrize(
    ("change", "message"), [("user_version = 2", "Upgrade crewrt"), ("application_id = 0", "some other database")]
)
async def test_a_newer_or_foreign_file_is_refused(tmp_path, change, message):
    shutil.copy(ROOT / "tests/fixtures/retrieval_1/memory.db", tmp_path)
    with closing(sqlite3.connect(tmp_path / "memory.db")) as db:
        db.execute(f"PRAGMA {change}")

    with pytest.raises(ConfigurationError, match=message):
        await Memory(tmp_path / "memory.db").recall("tea")


async def test_a_file_that_is_no_database_is_named_and_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("notes " * 100, "utf-8")

    with pytest.raises(CrewrtError, match=r"notes\.txt"):
        await Memory(tmp_path / "notes.txt").recall("tea")
    assert (tmp_path / "notes.txt").read_text("utf-8") == "notes " * 100


async def test_format_1_still_opens(tmp_path):
    shutil.copy(ROOT / "tests/fixtures/retrieval_1/memory.db", tmp_path)
    memory = Memory(tmp_path / "memory.db")

    [record] = await memory.scope("ann").recall("cafes", categories=["taste"])

    assert (record.content, record.metadata) == ("Ann drinks tea at the café in 東京", {"year": 2026})
    assert await memory.scope("ann").recall("東京") == [record]
    assert await memory.recall("tea") == []
    assert await memory.scope("ann").forget(record.content) == 1
