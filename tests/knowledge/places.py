"""Fixtures that run a test of memory or knowledge on each back end."""

import asyncio

import asyncpg
import pytest

from crewrt.knowledge.index import Index


async def sql(address, *statements):
    """The rows of the last."""
    connection = await asyncpg.connect(address)
    try:
        return [await connection.fetch(statement) for statement in statements][-1]
    finally:
        await connection.close()


@pytest.fixture(scope="module")
def addresses(postgres):
    """A database for each module, since one for each test would take longer than the tests."""
    plain, role = postgres.new_database(), "plain"
    name = plain.rpartition("/")[2]
    create = f"DO $$ BEGIN CREATE ROLE {role} LOGIN; EXCEPTION WHEN duplicate_object THEN NULL; END $$"
    asyncio.run(sql(plain, create, f"GRANT CREATE ON DATABASE {name} TO {role}"))  # only a superuser may add pgvector
    return {"postgres": postgres.new_database(), "no pgvector": plain.replace("//test:", f"//{role}:")}


def _emptied(request):
    address = request.getfixturevalue("addresses")[request.param]
    Index(address).clear()
    return address


@pytest.fixture(params=["postgres", "no pgvector"])
def address(request):
    return _emptied(request)


@pytest.fixture(params=["sqlite", "postgres", "no pgvector"])
def path(request, tmp_path):
    """An empty place that several objects and processes can share."""
    return str(tmp_path / "index.db") if request.param == "sqlite" else _emptied(request)


@pytest.fixture(params=["in memory", "postgres"])
def place(request):
    """An empty place for one object."""
    return None if request.param == "in memory" else _emptied(request)
