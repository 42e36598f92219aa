"""Peak memory of `MapLLM.map` over a large text: python -m benchmarks.documents [--megabytes 200]."""

import argparse
import asyncio
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CASES = {
    "lines": ("lines", 100, "\n"),
    "tokens": ("tokens", 2000, "\n"),
    "one-line": ("lines", 100, " "),
}
DIGEST = "A digest of two hundred characters. ".ljust(200, ".")


def write_text(path: Path, megabytes: int, ending: str) -> None:
    chance = random.Random(0)
    words = Path(argparse.__file__).read_text("utf-8").split()
    words = [word for word in words if word.isalpha() and word.isascii()]
    block = "".join(" ".join(chance.choices(words, k=14)) + "." + ending for _ in range(20_000))[:1_000_000]
    with path.open("w", encoding="utf-8") as file:
        for _ in range(megabytes):
            file.write(block)


def measure(path: Path, case: str, saved: bool) -> None:
    from crewrt import CheckpointConfig
    from crewrt.documents import FileLoader, MapLLM

    seen = 0

    async def model(messages: list[dict[str, str]]) -> str:
        nonlocal seen
        seen += len(messages[-1]["content"])
        return f"{seen} {DIGEST}"[:200]

    by, size, _ = CASES[case]
    checkpoint = CheckpointConfig(location=path.with_name("runs.db")) if saved else None
    began = time.perf_counter()
    digests = asyncio.run(MapLLM(FileLoader(path, by, size), llm=model, checkpoint=checkpoint).map("Summarise."))
    seconds = time.perf_counter() - began
    assert seen >= path.stat().st_size
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    megabytes = path.stat().st_size // 1_000_000
    print(
        f"| {megabytes} MB | {case} | {'yes' if saved else 'no'} | {len(digests)} | {peak:.0f} MiB | {seconds:.0f} s |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[2, 200])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        path, case, saved = options.measure
        return measure(Path(path), case, saved == "yes")
    print("| Text | Case | Checkpoint | Chunks | Peak RSS | Time |\n" + "| --- " * 6 + "|", flush=True)
    for case in options.cases:
        for megabytes in options.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                text = Path(folder, "text.txt")
                write_text(text, megabytes, CASES[case][2])
                for saved in ("no", "yes"):  # a process each, since the peak never comes down
                    command = [sys.executable, "-m", "benchmarks.documents", "--measure", str(text), case, saved]
                    subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
