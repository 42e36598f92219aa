import asyncio
import os
import signal

import pytest

from crewrt import CheckpointConfig, JsonProvider, SqliteProvider, event_bus
from crewrt.events import BaseEvent
from crewrt.hooks import clear_all_global_hooks
from tests import services
from tests.blocking import Detector
from tests.model_server import ModelServer

# A shell starts background jobs with Ctrl-C ignored, which the processes that tests start would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_BASE_URL", "_API_BASE", "_AUTH_TOKEN", "MODEL_NAME")) or name.startswith(
            ("MODEL", "AZURE_", "OPENAI_", "OTEL_")
        ):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    yield
    clear_all_global_hooks()
    assert event_bus.runs() == []


@pytest.fixture(scope="session")
def detector():
    with Detector() as watching:
        yield watching


@pytest.fixture(autouse=True)
def _nothing_blocks_the_loop(detector):
    yield
    if found := detector.take():
        pytest.fail("\n".join(found), pytrace=False)


@pytest.fixture
async def server():
    async with ModelServer() as running:
        yield running


@pytest.fixture
def heard():
    """Every event of the test, in order."""
    events = []

    async def hear(event):
        events.append(event)

    event_bus.on(BaseEvent)(hear)
    yield events
    event_bus.off(BaseEvent, hear)


@pytest.fixture(scope="session")
def postgres():
    with services.Postgres() as running:
        yield running


@pytest.fixture(scope="session")
def temporal():
    with services.Temporal() as running:
        yield running


@pytest.fixture
def database(postgres):
    """The address of an empty database."""
    return postgres.new_database()


@pytest.fixture(params=["sqlite", "json", "postgres"])
def any_checkpoint(request, tmp_path):
    if request.param == "postgres":
        return CheckpointConfig(request.getfixturevalue("database"))
    return _on_disk(request.param, tmp_path)


@pytest.fixture(params=["sqlite", "json"])
def checkpoint(request, tmp_path):
    return _on_disk(request.param, tmp_path)


def _on_disk(kind, tmp_path):
    if kind == "json":
        return CheckpointConfig(location=tmp_path / "store", provider=JsonProvider())
    return CheckpointConfig(location=tmp_path / "store" / "runs.db", provider=SqliteProvider())


@pytest.fixture
async def no_tasks_left():
    """Call it to check that no task of crewrt's is still going."""

    def check():
        assert [task for task in asyncio.all_tasks() if task.get_name().startswith("crewrt")] == []

    return check
