"""Speed and quality of the retrieval engine: python -m benchmarks.retrieval [speed] [quality] [options]."""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
import uuid
import zlib
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from crewrt.knowledge import Knowledge, StringKnowledgeSource
from crewrt.knowledge.index import Index
from crewrt.knowledge.store import Entry
from crewrt.knowledge.terms import STOP_WORDS

SCOPE = f"benchmark-{uuid.uuid4()}"  # it touches nothing else in a database
WORDS_IN_CHUNK, VOCABULARY, WIDTH = 80, 100_000, 384
FRAMES = ["What is the {} of {} when {} is in the {}?", "How do I {} a {} with {}?", "Why does {} {} the {} {} for {}?"]

# Model-labelled: a model wrote each question and named the topics that answer it, before any search was run.
QUESTIONS = {
    "What does the nonlocal statement do?": "nonlocal",
    "How do I check that a condition holds while debugging and raise an error otherwise?": "assert",
    "How can I leave a loop early?": "break",
    "How do I skip to the next iteration of a loop?": "continue",
    "How do I write a small anonymous function?": "lambda",
    "What do I put where a statement is required but nothing should happen?": "pass",
    "Which methods must a context manager define?": "context-managers with",
    "How do I set a breakpoint and step through my program?": "debugger",
    "Which operator binds more tightly, * or +?": "operator-summary",
    "How do I pad a number with zeros and show two decimals?": "formatstrings",
    "How do I make text upper case?": "string-methods",
    "Which values count as false?": "truth booleans",
    "How do I get a default value when a key is missing from a dictionary?": "typesmapping",
    "How do I run cleanup code whether or not an error happened?": "try",
    "How can I chain one exception to another as its cause?": "raise",
    "How do I load code from another file?": "import",
    "What is the difference between 'is' and '=='?": "comparisons",
    "How do I write a number in hexadecimal?": "integers",
    "How do I write a complex number?": "imaginary",
    "Why are names that start with two underscores changed inside a class?": "atom-identifiers id-classes identifiers",
    "What does __slots__ do?": "attribute-access",
    "How can I make an instance behave like a function?": "callable-types",
    "How do I raise a number to an exponent?": "power",
    "How do I move the bits of an integer to the left?": "shifting",
    "Is there a ternary operator?": "conditional",
    "How do I remove a variable?": "del",
    "When are default parameter values evaluated?": "function calls",
    "How do I assign to a module-level variable inside a function?": "global naming",
    "What does a backslash followed by n mean in a literal?": "strings",
    "When is an unreachable object's memory freed?": "objects",
    "How do I add an item to the end of a list?": "typesseq-mutable typesseq",
    "What makes a function a generator?": "yield",
}
# These topics repeat others word for word.
COLLECTIONS = ("compound", "specialnames", "execmodel")


def random_vectors(texts):
    """It costs next to nothing, so the figures are the engine's own."""
    return np.random.default_rng(zlib.crc32(texts[0].encode())).standard_normal((len(texts), WIDTH), np.float32)


def zipf_text(count):
    """Chunks whose words follow Zipf's law, with English function words at the top, and questions about them."""
    random = np.random.default_rng(7)
    vocabulary = np.array([*sorted(STOP_WORDS), *(f"w{rank}" for rank in range(VOCABULARY))], dtype=object)
    weights = 1 / np.arange(1, len(vocabulary) + 1)
    drawn = random.choice(len(vocabulary), (count, WORDS_IN_CHUNK), p=weights / weights.sum())
    chunks = [" ".join(vocabulary[row]) for row in drawn]
    questions = []
    for number, target in enumerate(random.integers(count, size=300)):
        content = vocabulary[[rank for rank in drawn[target] if rank >= len(STOP_WORDS)]]
        questions.append((FRAMES[number % 3].format(*random.choice(content, 5, replace=False)), chunks[target]))
    return chunks, questions


async def time_searches(name, index, questions):
    await index.search(SCOPE, "warm up")
    times, found = [], 0
    for question, target in questions:
        began = time.perf_counter()
        hits = await index.search(SCOPE, question)
        times.append((time.perf_counter() - began) * 1000)
        found += target in [hit.text for hit in hits]
    median, p95 = statistics.median(times), statistics.quantiles(times, n=20)[-1]
    share = f", source chunk in top 5 {found / len(questions):.0%}" if questions[0][1] else ""
    print(f"{name}: median {median:.1f} ms, p95 {p95:.1f} ms{share}")


async def speed(options):
    chunks, questions = zipf_text(options.chunks)
    with tempfile.TemporaryDirectory() as folder:
        path = options.address or Path(folder, "index.db")
        index = Index(path)
        try:
            await fill(index, chunks)
            await time_searches("lexical", index, questions)
            common = [(f"What is the w{n} of w{n + 1} and w{n + 7} in w{n + 20}?", None) for n in range(50)]
            await time_searches("lexical, only the commonest content words", index, common)
            await time_searches("hybrid", Index(path, random_vectors), questions)
        finally:
            await index.clear(SCOPE)


async def fill(index, chunks):
    began = time.perf_counter()
    for start in range(0, len(chunks), 500):
        await index.put(SCOPE, str(start), map(Entry, chunks[start : start + 500]), "1")
        if (start + 500) % (len(chunks) // 4) == 0:
            print(f"indexed {start + 500:,} chunks in {time.perf_counter() - began:.1f} s")


async def quality(options):
    sources = [
        StringKnowledgeSource(content=text, name=name, chunk_size=1000, chunk_overlap=100)
        for name, text in topics.items()
        if name not in COLLECTIONS
    ]
    print(f"{len(QUESTIONS)} model-labelled questions, {len(sources)} topics of Python {sys.version.split()[0]}")
    for name, embedder in (("lexical", None), ("hybrid with MiniLM", "local")):
        knowledge, ranks = Knowledge(sources, embedder=embedder, collection_name=SCOPE, path=options.address), []
        for question, answers in QUESTIONS.items():
            cited = [snippet.source for snippet in await knowledge.query(question, 10)]
            ranks.append(next((rank for rank, source in enumerate(cited, 1) if source in answers.split()), np.inf))
        await knowledge.reset()
        first, top5 = (sum(rank <= depth for rank in ranks) for depth in (1, 5))
        print(f"{name}: first {first}, top 5 {top5}, MRR@10 {statistics.mean(1 / rank for rank in ranks):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "quality"])
    parser.add_argument("--address", help="a postgresql:// address to use in place of SQLite")
    parser.add_argument("--chunks", type=int, default=100_000)
    arguments = parser.parse_args()
    for part in arguments.parts:
        asyncio.run({"speed": speed, "quality": quality}[part](arguments))
