import asyncio
import json
import threading
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property
from typing import Annotated, NamedTuple
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from pydantic import AfterValidator, AliasChoices, BaseModel, Field, PrivateAttr, SecretStr, model_validator
from pydantic.alias_generators import to_camel

from crewrt import CheckpointConfig, CrewOutput, RuntimeState, step
from crewrt.errors import CheckpointError, ConfigurationError, ResumeMismatchError, RunConflictError, StateConflictError
from crewrt.flow import (
    LAST,
    SUM,
    Counter,
    Flow,
    JsonFlowPersistence,
    SQLiteFlowPersistence,
    listen,
    or_,
    persist,
    router,
    start,
)
from tests.builders import agent, crew, python, spawn


class Item(BaseModel):
    price: Decimal
    tags: set[str] = set()


@dataclass(frozen=True)
class Point:
    x: float


class Colour(Enum):
    RED = 1


class Shop(BaseModel):
    token: UUID = Field(default_factory=uuid4)
    count: Counter = 0
    winner: Annotated[str, LAST] = ""
    plain: int = 0
    items: list[Item] = [Item(price=1), Item(price=2)]
    log: list[str] = []
    by_name: dict = {}


def overlapping(write, base=Flow[Shop], **members):
    def method(name):
        async def body(self):
            write(self.state, name)
            await asyncio.sleep(0.002 if name == "b" else 0)

        return start()(body)

    import types

    return types.new_class("Both", (base,), exec_body=lambda ns: ns.update(a=method("a"), b=method("b"), **members))


async def test_overlapping_writes_merge(checkpoint):
    def write(state, name):
        state.count += 1
        state.winner = name
        state.log.append(name)
        state.items["ab".index(name)].tags.add(name)
        state.by_name[name] = 1
        state.by_name.setdefault("shared", []).append(name)

    cls = overlapping(write)
    flow = cls(checkpoint=checkpoint)
    await flow.kickoff()

    state = flow.state
    assert (state.count, state.winner, state.log) == (2, "b", ["a", "b"])
    assert ([item.tags for item in state.items], state.by_name) == (
        [{"a"}, {"b"}],
        {"a": 1, "b": 1, "shared": ["a", "b"]},
    )
    assert (await cls.from_state(state.id, checkpoint)).state == state


@pytest.mark.parametrize(
    "write",
    [
        lambda state, name: setattr(state, "plain", state.plain + 1),
        lambda state, name: state.items.clear() if name == "a" else state.items.append(Item(price=3)),
        lambda state, name: state.items[0].tags.add("x") if name == "a" else state.items.pop(0),
        lambda state, name: state.by_name.update(key=[1] if name == "a" else {"x": 1}),
    ],
)
async def test_two_writes_to_one_value_name_both_methods_and_the_fix(write):
    with pytest.raises(StateConflictError, match=r"a and b overlapped and both wrote state\..*Counter"):
        await overlapping(write)().kickoff()


async def test_a_dict_state_declares_its_merges_on_the_class():
    flow = overlapping(lambda state, name: state.update(n=state.get("n", 0) + 1), Flow, state_merge={"n": SUM})()
    await flow.kickoff()
    assert flow.state["n"] == 2


VALUES = {
    "when": datetime(2030, 1, 2, 3, tzinfo=ZoneInfo("Europe/Oslo")),
    "mixed": [date(2030, 1, 2), timedelta(days=-1, microseconds=1), uuid4(), Decimal("1.10"), b"\xff", (1, 2.0), None],
    "nested": {1: {Item(price="2.5").price}, (1, 2): Item(price=3, tags={"a"}), "$": frozenset({Point(1.5)})},
    "others": [Colour.RED, defaultdict(list, a=[1]), float("inf"), {"$": "uuid", "value": "not one"}],
}


async def test_state_inputs_and_outputs_come_back_with_their_types(checkpoint):
    seen = []

    class Typed(Flow):
        @start()
        async def write(self):
            self.state["values"] = VALUES
            return VALUES, await crew(agent(lambda messages: "text"), "MARK").kickoff()

        @listen(write)
        def read(self, result):
            seen.append(
                (repr(self.state["values"]), repr(result[0]), self.state["day"], type(result[1]), result[1].raw)
            )
            assert len(seen) > 1

    with pytest.raises(AssertionError):
        await Typed(checkpoint=checkpoint).kickoff({"day": date(2030, 1, 1)}, run_id="r")
    flow = Typed(checkpoint=checkpoint)
    await flow.resume("r")

    assert seen == [(repr(VALUES), repr(VALUES), date(2030, 1, 1), CrewOutput, "text")] * 2
    assert "MARK" not in (await RuntimeState.load(checkpoint, "r")).to_json()
    other = Typed()
    other.reload(json.loads(json.dumps(flow.to_execution_data())))
    assert (other.state, other.completed_methods) == (flow.state, ["write", "read"])


@pytest.mark.parametrize("value", [threading.Lock(), SecretStr("key")])
async def test_a_value_that_cannot_be_stored_fails_with_its_path_and_only_under_a_checkpoint(checkpoint, value):
    class Holds(Flow):
        @start()
        def write(self):
            self.state["clients"] = {"db": [1, value]}

    with pytest.raises(CheckpointError, match=r"state\.clients\.db\[1\] is a"):
        await Holds(checkpoint=checkpoint).kickoff()
    with pytest.raises(CheckpointError, match=r"state\.first is a"):
        await Holds(checkpoint=checkpoint, first=value).kickoff()
    await Holds().kickoff()


async def test_a_changed_flow_is_refused_with_a_list_of_what_differs(checkpoint):
    def version(field, method, **members):
        from types import new_class

        from pydantic import create_model

        members |= {"first": start()(lambda self: 1), method: listen("first")(lambda self: 1 / 0)}
        model = create_model("State", **{field: (int, 0)})
        return new_class("Deployed", (Flow[model],), exec_body=lambda ns: ns.update(members))(checkpoint=checkpoint)

    with pytest.raises(ZeroDivisionError):
        await version("total", "charge").kickoff(run_id="r")
    with pytest.raises(ResumeMismatchError, match="method charge is gone; the state field total is gone"):
        await version("amount", "bill").resume("r")
    with pytest.raises(ResumeMismatchError, match="state_version 1"):
        await version("total", "charge", state_version=2).resume("r")


@pytest.mark.parametrize("store", [JsonFlowPersistence, SQLiteFlowPersistence])
async def test_persist_loads_an_ids_last_state_and_runs_every_method_again(store, tmp_path):
    @persist(store(tmp_path / "flows"))
    class Visits(Flow[Shop]):
        @start()
        def visit(self):
            self.state.plain += 1
            return self.state.plain

    first = Visits()
    await first.kickoff()
    flow_id = first.state.id

    assert [await Visits().kickoff({"id": key}) for key in (flow_id, flow_id, "new", "new", "ne")] == [2, 3, 1, 2, 1]
    branch = Visits()
    assert (await branch.kickoff(restore_from_state_id=flow_id), branch.state.id != flow_id) == (4, True)
    restored = await Visits.from_state(flow_id)
    assert (restored.state.plain, restored.state.token, restored.state.id) == (3, first.state.token, flow_id)


async def test_a_fork_redoes_a_method_and_a_wrapped_side_effect_is_not_repeated_on_resume(checkpoint):
    effects, failures = [], [OSError()]

    class Order(Flow):
        @start()
        async def reserve(self):
            effects.append("reserve")

        @listen(reserve)
        async def pay(self):
            await step("charge", effects.append, "charge")
            if failures:
                raise failures.pop()

    with pytest.raises(OSError):  # noqa: PT011
        await Order(checkpoint=checkpoint).kickoff(run_id="r")
    await Order(checkpoint=checkpoint).resume("r")
    assert effects == ["reserve", "charge"]

    await (await RuntimeState.load(checkpoint, "r")).fork("flow/pay:0", run_id="f").restore(checkpoint)
    await Order(checkpoint=checkpoint).resume("f")
    assert effects == ["reserve", "charge", "charge"]


async def test_another_process_resumes_with_the_same_types():
    program = """
import asyncio, sys
from decimal import Decimal
from pydantic import BaseModel
from crewrt.flow import *
from tests.builders import *
class Line(BaseModel):
    price: Decimal
class Review(Flow):
    checkpoint = True
    @start()
    @human_feedback("Good?", emit=["approved", "rejected"])
    def draft(self):
        print("drafting")
        self.state["out"] = agent(lambda messages: "text").kickoff_sync("Go")
        return Line(price="1.50")
    @listen("approved")
    def publish(self, result):
        print(repr(result.output), self.state["out"].raw)
async def later():
    await (await Review.from_pending("r")).resume("approved")
asyncio.run(later()) if sys.argv[1:] else Review().kickoff_sync(run_id="r")
"""
    assert await python("-c", program) == (0, "drafting\n", "")
    assert await python("-c", program, "later") == (0, "Line(price=Decimal('1.50')) text\n", "")


async def test_writes_from_a_methods_own_threads_count_or_are_refused():
    class Pool(Flow[Shop]):
        @start()
        def work(self):
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(lambda name: self.state.log.append(name), "abcd"))  # noqa: PLW0108

    class Beside(Pool):
        @start()
        async def other(self):
            await asyncio.sleep(120)

    flow = Pool()
    await flow.kickoff()
    assert sorted(flow.state.log) == list("abcd")
    with pytest.raises(StateConflictError, match=r"A thread wrote state\.log"):
        await Beside().kickoff()


@pytest.mark.parametrize("saved", [True, False])
async def test_a_returned_field_is_still_that_field_after_a_pause(saved):
    class Scores(Flow[Shop]):
        @start()
        async def load(self):
            return self.state.log

        @listen(load)
        async def score(self, log):
            log.append("before")
            log.append(await self.ask("Score?"))

    flow = Scores(checkpoint=saved)
    await flow.kickoff()
    await flow.resume("9")
    assert (flow.state.log, flow.method_outputs[0]) == (["before", "9"], [])


async def test_a_persisted_state_keeps_its_id_and_is_kept_inside_another_flow():
    @persist()
    class Visits(Flow[Shop]):
        @start()
        async def visit(self):
            self.state.plain += 1
            return self.state.plain

    class Outer(Flow):
        @start()
        async def thrice(self):
            return [await Visits().kickoff({"id": "ann"}) for _ in range(3)]

    assert await Outer().kickoff() == [1, 2, 3]
    flow = Visits()
    flow_id = flow.state.id
    assert [await flow.kickoff(), await flow.kickoff(), await Visits(id=flow_id).kickoff()] == [1, 2, 3]
    assert flow.state.id == flow_id


async def test_a_pause_names_an_id_that_finds_its_run():
    class Asks(Flow):
        checkpoint = True

        @start()
        async def ask_once(self):
            return await self.ask("Well?")

    pending = await Asks().kickoff({"id": "ann"}, run_id="ticket")
    assert await (await Asks.from_pending(pending.context.flow_id)).resume("yes") == "yes"


def visits_in(store):
    @persist(store)
    class Visits(Flow):
        @start()
        async def visit(self):
            seen = self.state.get("count", 0)
            await asyncio.sleep(0.002)
            if self.state.pop("fail", False):
                raise OSError
            self.state["count"] = seen + 1
            return seen + 1

    return Visits


async def test_runs_that_overlap_on_a_persisted_id_take_turns_and_lose_no_write(any_checkpoint):
    visits = visits_in(any_checkpoint)
    counts = await asyncio.gather(*(visits().kickoff({"id": key}) for key in ["ann", "bob"] * 10))
    assert sorted(counts[::2]) == sorted(counts[1::2]) == list(range(1, 11))
    assert (await visits.from_state("ann")).state["count"] == 10


async def test_processes_take_turns_on_a_persisted_id(tmp_path):
    program = """
import asyncio, sys
from crewrt import CheckpointConfig
from tests.flow.test_state import visits_in
visits = visits_in(CheckpointConfig(sys.argv[1]))
async def main():
    print(*await asyncio.gather(*(visits().kickoff({"id": "ann"}) for _ in range(15))))
sys.stdin.readline()
asyncio.run(main())
"""
    processes = [await spawn("-c", program, tmp_path / "flows.db") for _ in range(3)]
    outputs = await asyncio.gather(*(process.communicate(b"\n") for process in processes))
    assert sorted(int(count) for out, _ in outputs for count in out.split()) == list(range(1, 46))


async def test_a_persisted_id_outlasts_runs_that_fail_give_up_or_are_deleted(checkpoint):
    visits = visits_in(checkpoint)
    first = visits()
    await first.kickoff()
    again = {"id": first.state["id"]}
    running, waiting = (asyncio.create_task(visits().kickoff(again)) for _ in range(2))
    await asyncio.sleep(0)
    waiting.cancel()
    assert await running == 2
    assert await first.kickoff() == 3  # not 2, which its own memory would give
    with pytest.raises(OSError):  # noqa: PT011
        await visits().kickoff({**again, "fail": True})
    await checkpoint.prune(statuses=("failed", "cancelled"))
    assert await visits().kickoff(again) == 4


async def test_a_persisted_flow_that_would_wait_for_itself_is_refused():
    @persist()
    class Again(Flow):
        @start()
        async def again(self):
            await Again().kickoff({"id": "ann"})

    with pytest.raises(RunConflictError, match="wait for the other"):
        await Again().kickoff({"id": "ann"})


async def test_misspelt_settings_and_inputs_are_not_dropped_in_silence():
    class Typed(Flow[Shop]):
        @start()
        async def go(self): ...

    class Plain(Flow):
        @start()
        async def go(self):
            return self.state["checkpoints"]

    for flow in (Typed, Plain):
        with pytest.raises(ConfigurationError, match="Did you mean 'checkpoint'"):
            flow(checkpont=True)
    with pytest.warns(UserWarning, match="Did you mean 'winner'"):
        Typed(winer="Ann")
    with pytest.raises(ConfigurationError, match="Did you mean 'winner'"):
        await Typed().kickoff({"winer": "Ann"})
    assert await Plain(checkpoints=["A"]).kickoff() == ["A"]


@pytest.mark.parametrize("shape", ["by id", "partly compared", "by identity"])
async def test_an_edit_is_saved_whatever_its_class_calls_equal(checkpoint, shape):
    class Ticket(BaseModel):
        key: int
        note: str

        def __eq__(self, other):
            return self.key == other.key

        def __hash__(self):
            return self.key

    @dataclass(eq=shape != "by identity")
    class Job:
        key: int
        note: str = field(compare=False)

    kind = Ticket if shape == "by id" else Job

    class Desk(Flow):
        @start()
        async def edit(self):
            self.state["open"][0].note = "edited"

        @listen(edit)
        async def left(self):
            self.state["open"].append(kind(key=1, note="left"))

        @listen(edit)
        async def right(self):
            self.state["open"].append(kind(key=2, note="right"))

    await Desk(checkpoint=checkpoint, open=[kind(key=0, note="new")]).kickoff(run_id="r")
    saved = await Desk.from_state("r", checkpoint)
    assert [each.note for each in saved.state["open"]] == ["edited", "left", "right"]


class Pair(NamedTuple):
    name: str
    items: list


def as_decimals(prices):
    for key in range(len(prices)):
        prices[key] = Decimal(str(prices[key]))
    return prices


@pytest.mark.parametrize(
    ("before", "edit"),
    [
        ({"b": [2], "c": 3, "a": 1}, lambda scores: dict(sorted(scores.items()))),
        ({"a": [1], "b": 2}, lambda recent: {"new": 0, "b": 5, "a": recent["a"]}),
        ({n: n / 10 for n in range(70)}, as_decimals),
        (Decimal("2.5"), lambda price: price.quantize(Decimal("0.01"))),
        ([0.5, 2.5], as_decimals),
        (
            [{"price": 0.1}, {"price": 0.3}, {"price": 2.5}],
            lambda rows: [{"price": Decimal(str(r["price"]))} for r in rows],
        ),
        ([{"n": n, "ok": 1} for n in range(99)], lambda rows: [*rows[:70], {"n": 70, "ok": True}, *rows[71:]]),
        ([{"b": 1, "a": 1}], lambda rows: [dict(sorted(row.items())) for row in rows]),
        ([["x", Item(price=2)]], lambda rows: [["x", Item(price="2.00")], "more"]),
        ([["x", Point(2)]], lambda rows: [["x", Point(2.0)]]),
        ([datetime(2030, 1, 1, tzinfo=UTC)], lambda times: [times[0].astimezone(ZoneInfo("Asia/Tokyo"))]),
        (Pair("a", []), lambda pair: pair.items.append(1) or pair),
    ],
)
@pytest.mark.parametrize("then", ["saved", "branches", "pauses", "overlapped"])
async def test_a_change_of_order_or_type_is_kept(tmp_path, before, edit, then):
    seen = []

    async def go(self):
        self.state["value"] = edit(self.state["value"])
        seen.append(repr(self.state["value"]))

    async def beside(self):
        self.state["other"] = 1

    async def look(self):
        self.state["looks"].append(1)
        if then == "pauses":
            await self.ask("Go on?")
        seen.append(repr(self.state["value"]))

    extra = (
        {"beside": (listen("go") if then == "branches" else start())(beside)}
        if then in ("branches", "overlapped")
        else {}
    )
    kind = type("Editing", (Flow,), {"go": start()(go), **extra, "look": listen("go")(look)})
    saved = CheckpointConfig(tmp_path / "runs.db") if then == "saved" else False
    flow = kind(checkpoint=saved, value=before, looks=[])
    await flow.kickoff(run_id="r")
    if then == "pauses":
        await flow.resume("Yes")
    last = await kind.from_state("r", saved) if saved else flow

    assert seen == [repr(last.state["value"])] * 2 != [repr(before)] * 2
    assert last.state["looks"] == [1]


@pytest.mark.parametrize("saved", [False, True])
async def test_private_attributes_reach_each_branch_and_are_never_stored(checkpoint, saved):
    class Row(BaseModel):
        _client: object = None

    class Table(Row):
        rows: list[Row] = [Row()]

    client, seen = threading.Lock(), []

    class Sharing(Flow[Table]):
        @start()
        async def connect(self):
            self.state._client, self.state.rows[0]._client = client, "SECRET"

        @listen(connect)
        async def left(self):
            seen.append((self.state._client, self.state.rows[0]._client))

        @listen(connect)
        async def right(self):
            seen.append((self.state._client, self.state.rows[0]._client))

    await Sharing(checkpoint=saved and checkpoint).kickoff(run_id="r")

    assert seen == [(client, "SECRET")] * 2
    assert Sharing().state.rows[0]._client is None
    if saved:
        assert "SECRET" not in (await RuntimeState.load(checkpoint, "r")).to_json()
        assert (await Sharing.from_state("r", checkpoint)).state._client is None


async def test_methods_that_overlap_may_both_sort_a_dict():
    def adding(key):
        async def add(self):
            self.state["scores"] = dict(sorted({**self.state["scores"], key: 0}.items()))

        return start()(add)

    flow = type("Sorting", (Flow,), {"left": adding("a"), "right": adding("b")})(scores={"z": 1, "y": 2})
    await flow.kickoff()
    assert flow.state["scores"] == {"a": 0, "b": 0, "y": 2, "z": 1}


async def test_a_forks_inputs_keep_their_types(checkpoint):
    class Echo(Flow):
        @start()
        def go(self):
            return self.state["day"], self.state["price"]

    await Echo(checkpoint=checkpoint).kickoff({"day": date(2030, 1, 1), "price": Decimal("2.50")}, run_id="r")
    fork = (await RuntimeState.load(checkpoint, "r")).fork(inputs={"day": date(2031, 1, 1)})
    await fork.restore(checkpoint)
    assert await Echo(checkpoint=checkpoint).resume(fork.run_id) == (date(2031, 1, 1), Decimal("2.50"))


async def test_an_answer_reaches_only_the_run_that_asked(checkpoint):
    class Refund(Flow):
        @start()
        async def pay(self):
            return self.state["cents"], await self.ask("Pay?")

    first, _ = [await Refund(checkpoint=checkpoint).kickoff({"id": "ann", "cents": cents}) for cents in (5, 5000)]

    with pytest.raises(RunConflictError, match="could reach the wrong one"):
        await Refund.from_pending(first.context.flow_id, checkpoint)
    assert await (await Refund.from_pending(first.context.run_id, checkpoint)).resume("Yes") == (5, "Yes")


@pytest.mark.parametrize("empty", [None, ""])
async def test_those_with_no_id_yet_share_no_state(checkpoint, empty):
    @persist(checkpoint)
    class Visits(Flow):
        @start()
        def visit(self):
            self.state["count"] = self.state.get("count", 0) + 1
            return self.state["count"]

    assert [await Visits().kickoff({"id": empty}) + await Visits(id=empty).kickoff() for _ in "ab"] == [2, 2]
    assert [await Visits(persistence=False).kickoff({"id": "ann"}) for _ in "ab"] == [1, 1]


async def test_a_first_state_is_what_its_model_would_build(checkpoint):
    class Trip(BaseModel):
        budget: int = 0
        spent: int = 0
        text: str = ""
        words: list[str] = []
        ids: list[int] = Field(default=[], validation_alias="orderIds")

        @model_validator(mode="after")
        def check(self):
            assert self.spent <= self.budget
            self.words = self.text.split()
            return self

    @persist(checkpoint)
    class Plan(Flow[Trip]):
        @start()
        def go(self):
            return self.state.budget, self.state.spent, self.state.words, self.state.ids

    assert await Plan(budget=9).kickoff({"id": "a", "text": "x y", "orderIds": [1]}) == (9, 0, ["x", "y"], [1])
    assert await Plan().kickoff({"id": "a", "spent": 5}) == (9, 5, ["x", "y"], [1])
    assert await Plan().kickoff({"id": "a"}) == (9, 5, ["x", "y"], [1])


async def test_a_listener_is_neither_dropped_nor_doubled():
    class Mail(Flow):
        @start()
        @router()
        def check(self):
            return "approved"

        @listen("approved")
        def approved(self): ...

        @listen("approved")
        def send(self): ...

    flow = Mail()
    await flow.kickoff()
    assert flow.method_execution_counts == {"check": 1, "approved": 1, "send": 1}
    with pytest.raises(ConfigurationError, match=r"Join them with or_"):
        listen("a")(listen("b")(lambda self: None))


async def test_the_output_of_a_batch_or_a_map_is_saved(checkpoint):
    from crewrt.documents import MapLLM, StringLoader

    class Both(Flow):
        @start()
        async def go(self):
            self.state["batch"] = await agent(lambda messages: "Hi").kickoff_for_each(["a", "b"])
            self.state["map"] = await MapLLM(StringLoader("a"), llm=lambda messages: "Hi").map("Repeat.")

    flow = Both(checkpoint=checkpoint)
    await flow.kickoff(run_id="r")
    saved = (await Both.from_state("r", checkpoint)).state

    assert ([each.raw for each in saved["batch"]], saved["map"]) == (["Hi", "Hi"], ["Hi"])
    assert saved["batch"].token_usage == flow.state["batch"].token_usage
    assert (saved["map"].locations, saved["map"].token_usage.successful_requests) == (flow.state["map"].locations, 1)


@pytest.mark.parametrize("other", [None, "bob"])
async def test_an_instance_used_again_keeps_ids_apart(checkpoint, other):
    @persist(checkpoint)
    class Chat(Flow):
        @start()
        def go(self):
            self.state["log"].append(self.state["said"])
            return self.state["log"]

    flow = Chat()
    flow.state["log"] = []
    assert await flow.kickoff({"id": "ann", "said": "secret"}) == ["secret"]
    assert await flow.kickoff({"id": other, "said": "hello"}) == ["hello"]
    assert await flow.kickoff({"id": "ann", "said": "back"}) == ["secret", "back"]
    assert await flow.kickoff_for_each([{"id": other and "cy", "said": "hi"}]) == [["hi"]]


async def test_the_id_of_a_first_run_never_stands_for_a_later_one(checkpoint):
    @persist(checkpoint)
    class Refund(Flow):
        @start()
        async def pay(self):
            return self.state["cents"], await self.ask("Pay?")

    flow = Refund()
    first = await flow.kickoff({"cents": 5})
    assert await (await Refund.from_pending(first.run_id)).resume("Yes") == (5, "Yes")
    await Refund().kickoff({"id": flow.flow_id, "cents": 5000})

    with pytest.raises(RunConflictError, match="not waiting"):
        await Refund.from_pending(first.run_id)
    assert (await Refund().resume(flow.flow_id)).run_id not in (first.run_id, flow.flow_id)


async def test_validators_see_saved_values_and_change_only_what_follows_from_the_inputs(checkpoint):
    class Order(BaseModel):
        price: int = 10
        count: int = 0
        limit: int = Field(default=100, alias="mostCents")
        total: int = 0
        left: int = 0
        code: Annotated[str, AfterValidator(lambda code: f"{code}{uuid4()}")] = ""

        @model_validator(mode="after")
        def derive(self):
            self.total, self.left = self.price * self.count, self.limit
            assert self.total <= self.limit, "too dear"
            return self

    @persist(checkpoint)
    class Shop(Flow[Order]):
        @start()
        def go(self):
            self.state.left -= 1
            return self.state.total, self.state.left, self.state.code

    *first, code = await Shop(mostCents=20).kickoff({"id": "a", "price": 3, "count": 1, "code": "x"})
    assert first == [3, 19]
    assert await Shop().kickoff({"id": "a", "count": 5}) == (15, 18, code)
    with pytest.raises(ConfigurationError, match="too dear"):
        await Shop().kickoff({"id": "a", "count": 7})


async def test_runs_share_no_item_of_a_deque():
    class Chat(Flow):
        initial_state = {"turns": deque([[]], maxlen=5)}

        @start()
        def go(self):
            self.state["turns"][-1].append(self.state["said"])
            return self.state["turns"], self.state["turns"].maxlen

    assert [await Chat().kickoff({"said": said}) for said in "ab"] == [(deque([["a"]]), 5), (deque([["b"]]), 5)]


async def test_a_cycle_whose_label_is_its_methods_name_runs_each_lap_once():
    class Blog(Flow):
        @start()
        def begin(self): ...

        @listen(or_(begin, "write"))
        def write(self):
            self.state["drafts"] = self.state.get("drafts", 0) + 1

        @router("write")
        def judge(self):
            return "done" if self.state["drafts"] == 2 else "write"

        @listen("done")
        def publish(self): ...

    flow = Blog()
    await flow.kickoff()
    assert flow.method_execution_counts == {"begin": 1, "write": 2, "judge": 2, "publish": 1}


async def test_a_saved_field_is_converted_once_and_a_rule_holds_whatever_came_before(checkpoint):
    class Account(BaseModel, alias_generator=to_camel):
        price: Annotated[int, AfterValidator(lambda dollars: dollars * 100)]
        item_count: int = 1
        balance: int = 1000
        total: int = 0

        @model_validator(mode="after")
        def _check(self):
            self.total = self.price * self.item_count
            assert self.total <= self.balance, "overdrawn"
            return self

    @persist(checkpoint)
    class Pay(Flow[Account]):
        @start()
        def pay(self):
            self.state.balance -= self.state.total
            return self.state.id, self.state.total

    assert await Pay().kickoff({"id": "a", "price": 1}) == ("a", 100)
    assert await Pay().kickoff({"id": "a", "itemCount": 7}) == ("a", 700)
    with pytest.raises(ConfigurationError, match="overdrawn"):
        await Pay().kickoff({"id": "a", "itemCount": 3})
    assert await Pay().kickoff({"id": "a", "itemCount": 2}) == ("a", 200)


async def test_what_a_model_works_out_after_init_follows_the_inputs():
    class Page(BaseModel):
        title: str = "Untitled"
        slug: str = ""
        _seen: list = []

        def model_post_init(self, context):
            self.slug = self.title.lower()
            self._seen.append(self.title)

    class Publish(Flow[Page]):
        @start()
        def go(self):
            return self.state.slug, self.state._seen

    assert await Publish().kickoff({"title": "Bees"}) == ("bees", ["Bees"])


async def test_a_rule_neither_refills_nor_renews_what_was_saved(checkpoint):
    class Chat(BaseModel, revalidate_instances="always"):
        text: str = Field(validation_alias=AliasChoices("q", "query"))
        quota: int = 2
        left: int = 0
        thread: str = ""

        def model_post_init(self, context):
            self.text = self.text.lower()

        @cached_property
        def allowance(self):
            return self.quota

        @model_validator(mode="after")
        def begin(self):
            self.left, self.thread = self.allowance, uuid4().hex
            return self

    @persist(checkpoint)
    class Talk(Flow[Chat]):
        @start()
        def go(self):
            self.state.left = max(self.state.left - 1, 0)
            return self.state.text, self.state.left, self.state.thread

    texts, left, threads = zip(*[await Talk().kickoff({"id": "a", "q": text}) for text in "ABC"], strict=True)
    assert (texts, left, len(set(threads))) == (("a", "b", "c"), (1, 0, 0), 1)


class Trail(BaseModel):
    day: date | None = None
    steps: list[str] = Field(default_factory=lambda: ["search"])
    _lock: object = PrivateAttr(default_factory=threading.Lock)

    @model_validator(mode="after")
    def finish(self):
        self.steps.append("finish")
        return self


@pytest.mark.parametrize("initial", [{"day": "2030-01-02"}, Trail(day="2030-01-02")])
async def test_an_initial_state_goes_through_its_model_once(initial):
    class Walk(Flow[Trail]):
        @start()
        def go(self):
            return self.state.day, self.state.steps

    flow = Walk(initial_state=initial)
    assert not flow.state._lock.locked()
    assert await flow.kickoff() == (date(2030, 1, 2), ["search", "finish"])
