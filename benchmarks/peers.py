"""The runtimes that are measured, each in an environment of its own."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
_SAVERS = ["langgraph-checkpoint-sqlite", "langgraph-checkpoint-postgres", "psycopg[binary]"]
PEERS = {
    "agno": [
        "agno==3.3.*",
        "openai",
        "anthropic",
        "google-genai",
        "sqlalchemy[asyncio]",
        "fastapi",
        "uvicorn[standard]",
    ],
    "openai_agents": ["openai-agents==0.30.*"],
    "langgraph": ["langgraph==1.3.*", "langchain", "langchain-openai", *_SAVERS],
    "pydantic_ai": ["pydantic-ai-slim[openai,anthropic,google]==2.85.*"],
    "crewai": ["crewai==1.15.*"],
}
OLDER_PYTHON = {"crewai": "3.13"}  # the newest that it installs on
OURS = ["floor", "crewrt", "crewrt_observed"]
NO_TELEMETRY = {
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "OTEL_SDK_DISABLED": "true",
    "AGNO_TELEMETRY": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
}


def python_for(runtime):
    """Each peer has its own environment, with bytecode compiled."""
    if runtime in OURS:
        return sys.executable
    folder = ROOT / "benchmarks" / ".peers" / runtime
    python = folder / "bin" / "python"
    interpreter = OLDER_PYTHON.get(runtime, sys.executable)
    ready, wanted = folder / "ready", " ".join([interpreter, *PEERS[runtime]])
    if not (ready.exists() and ready.read_text("utf-8") == wanted):
        print(f"Installing {runtime}", file=sys.stderr)
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--clear", "--python", interpreter, folder], check=True)
        subprocess.run([*uv, "pip", "install", "--compile-bytecode", "--python", python, *PEERS[runtime]], check=True)
        ready.write_text(wanted, "utf-8")
    return python
