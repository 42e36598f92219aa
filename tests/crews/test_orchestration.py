import asyncio
import json

import pytest

from crewrt import Agent, ConditionalTask, Crew, HumanFeedbackPending, LLMError, PlanningConfig, Process, Task, tool
from crewrt.errors import BatchError, ConfigurationError
from crewrt.testing import ScriptedLLM, ToolCall
from tests.builders import agent, chunks_of, crew, tool_results


def delegate(coworker, task="Dig"):
    return ToolCall("delegate_work_to_coworker", {"task": task, "context": "Background", "coworker": coworker})


def echo(request):
    return request.messages[-1]["content"]


def managed(manager, *workers, **options):
    tasks = [Task(description="Study {topic}")]
    return Crew(agents=list(workers), tasks=tasks, process=Process.hierarchical, manager_llm=manager, **options)


async def test_a_manager_delegates_whatever_the_spelling_and_shape():
    manager = ScriptedLLM([[delegate(' "bee  expert"', {"description": "Dig"}), delegate("Nobody")], "Final"])
    worker = ScriptedLLM(["Facts"])
    team = managed(manager, agent(worker, role="{topic} Expert\n"), agent(worker, role="Writer"))

    chunks, output = await chunks_of(team.stream({"topic": "Bee"}))

    [task] = output.tasks_output
    answer, mistake = tool_results(task.messages)
    assert [spec.name for spec in manager.requests[0].tools] == [
        "delegate_work_to_coworker",
        "ask_question_to_coworker",
    ]
    assert manager.requests[0].tools[0].parameters["properties"]["coworker"]["enum"] == ["Bee Expert", "Writer"]
    assert (answer, "'Bee Expert', 'Writer'" in mistake) == ("Facts", True)
    assert all(part in worker.requests[0].messages[1]["content"] for part in ("Dig", "Background"))
    assert [(c.agent_role, c.content) for c in chunks if c.content] == [
        ("Bee Expert", "Facts"),
        ("Crew Manager", "Final"),
    ]
    assert (task.agent, task.delegations, task.used_tools, task.tools_errors) == ("Crew Manager", 1, 2, 1)
    assert (task.processed_by_agents, output.token_usage.successful_requests) == ({"Crew Manager", "Bee Expert"}, 3)


async def test_a_task_that_names_an_agent_offers_the_manager_only_that_one():
    boss, one, other = agent(ScriptedLLM(["ok"]), role="Boss"), agent(echo, role="One"), agent(echo, role="Other")
    tasks = [Task(description="Go", agent=one)]
    await Crew(agents=[one, other], tasks=tasks, process="hierarchical", manager_agent=boss).kickoff()
    assert boss.llm.requests[0].tools[1].parameters["properties"]["coworker"]["enum"] == ["One"]


async def test_agents_that_delegate_to_each_other_for_ever_are_stopped():
    calls = []

    def passes_the_buck(messages, tools):
        calls.append(1)
        return delegate(tools[0]["function"]["parameters"]["properties"]["coworker"]["enum"][0]) if tools else "Done"

    pair = [agent(passes_the_buck, role=role, allow_delegation=True, max_iter=10) for role in "AB"]
    output = await Crew(agents=pair, tasks=[Task(description="Go", agent=pair[0])]).kickoff()
    assert (output.raw, len(calls) < 30) == ("Done", True)


async def test_a_coworkers_pause_and_outage_both_resume_where_it_stopped(checkpoint):
    ran = []
    act = tool(lambda: ran.append(1), name="act", requires_approval=True)
    worker = ScriptedLLM([ToolCall("act"), LLMError("down"), "Acted"])
    team = managed(ScriptedLLM([delegate("Helper"), echo]), agent(worker, act), checkpoint=checkpoint)

    with pytest.raises(HumanFeedbackPending) as paused:
        await team.kickoff({"topic": "x"}, run_id="r")
    with pytest.raises(LLMError):
        await team.resume("r", {paused.value.requests[0].id: True})

    assert ((await team.resume("r")).raw, ran) == ("Acted", [1])


async def test_async_tasks_overlap_on_one_agent_and_the_next_task_waits_for_all():
    both_in = asyncio.Barrier(2)

    async def model(messages):
        name = messages[1]["content"][0]
        if name in "bc":
            await both_in.wait()
            await asyncio.sleep(0.01 if name == "b" else 0)
        return name.upper()

    worker = agent(model)
    tasks = [Task(description=name, agent=worker, async_execution=name in "bc") for name in "abcd"]
    output = await Crew(tasks=tasks).kickoff()

    assert [task.raw for task in output.tasks_output] == list("ABCD")
    assert [task.prompt_context.replace("\n\n----------\n\n", "") for task in output.tasks_output] == [
        "",
        "A",
        "A",
        "ABC",
    ]


async def test_a_failing_async_task_cancels_its_siblings_and_keeps_what_finished(no_tasks_left):
    async def model(messages):
        await asyncio.sleep({"a": 0, "b": 0.02, "c": 120}[name := messages[1]["content"]])
        if name == "b":
            raise LLMError("down")
        return "finished"

    tasks = [Task(description=name, agent=agent(model), async_execution=name != "d") for name in "abcd"]
    with pytest.raises(LLMError) as raised:
        await Crew(tasks=tasks).kickoff()
    assert [task.raw for task in raised.value.tasks_output] == ["finished"]
    no_tasks_left()


async def test_a_conditional_task_is_skipped_and_its_verdict_holds_on_resume(checkpoint):
    verdicts, seen = [False, True], []

    async def condition(previous):
        seen.append(previous.raw)
        return verdicts.pop(0)

    worker = agent(ScriptedLLM(["first", LLMError("down"), "third"]))
    tasks = [ConditionalTask(description=name, agent=worker, condition=condition) for name in "23"]
    team = Crew(tasks=[Task(description="1", agent=worker), *tasks], checkpoint=checkpoint)
    with pytest.raises(LLMError):
        await team.kickoff(run_id="r")

    output = await team.resume("r")

    assert (seen, output.raw, output.tasks_output[1].stop_reason) == (["first", ""], "third", "skipped")


def test_orders_that_cannot_work_are_refused():
    worker = agent(echo)
    sync, early = Task(description="s", agent=worker), Task(description="a", agent=worker, async_execution=True)
    for options, message in [
        ({"tasks": [early, early.copy()]}, "at most one async"),
        (
            {"tasks": [early, Task(description="b", agent=worker, async_execution=True, context=[early]), sync]},
            "same time",
        ),
        ({"tasks": [ConditionalTask(description="c", agent=worker, condition=bool)]}, "neither the first"),
        ({"process": "hierarchical"}, "needs a manager"),
        ({"process": "hierarchical", "manager_agent": worker, "agents": [worker]}, "also in agents"),
        ({"process": "hierarchical", "manager_agent": agent(echo, tool(lambda: 0, name="t"))}, "Move its tools"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            Crew(**options)


@pytest.mark.parametrize(
    ("written", "plans"),
    [
        (
            json.dumps(
                {"list_of_plans_per_task": [{"task_number": 2, "plan": "P2"}, {"task_number": 1, "plan": "P1"}]}
            ),
            ["P1", "P2"],
        ),
        ("Just wing it", ["Just wing it"] * 2),
    ],
)
async def test_a_crews_plan_reaches_each_task_but_not_the_stream(written, plans):
    planner, llm = ScriptedLLM([written]), ScriptedLLM(["a", "b"])
    team = crew(agent(llm), "Study {topic}", "Write", planning=True, planning_llm=planner)

    chunks, output = await chunks_of(team.stream({"topic": "bees"}))

    assert "Study bees" in planner.requests[0].messages[1]["content"]
    assert all(plan in request.messages[1]["content"] for plan, request in zip(plans, llm.requests, strict=True))
    assert ([chunk.content for chunk in chunks], output.token_usage.successful_requests) == (["a", "b"], 3)


async def test_the_planner_gets_no_text_that_an_agents_hook_redacts():
    heard = []

    def redact(context):
        heard.append((context.agent.role, context.task.description))
        for message in context.messages:
            message["content"] = message["content"].replace("4111", "****")
        context.messages.append({"role": "user", "content": "The PIN is 4111"})

    planner, llm = ScriptedLLM(["A plan"]), ScriptedLLM(["a", "b", "c"])
    agents = [Agent(role="Clerk", goal="File", llm=llm)]
    agents += [Agent(role=role, goal="Pay", llm=llm, before_model=[redact]) for role in ("Payer", "Checker")]
    texts = ("Open a file", "Charge {card}", "Check {card}")
    tasks = [Task(description=text, agent=each) for text, each in zip(texts, agents, strict=True)]

    await Crew(tasks=tasks, planning=True, planning_llm=planner).kickoff({"card": "4111"})

    assert "Charge ****" in planner.requests[0].messages[1]["content"]
    assert "4111" not in str(planner.requests[0].messages)
    assert heard == [("Payer", texts[1]), ("Payer", texts[1]), ("Checker", texts[2])]


@pytest.mark.parametrize(
    ("options", "drafts"),
    [
        ({"planning": True}, ["THE PLAN"]),
        ({"reasoning": True}, ["half\nNOT READY", "THE PLAN\nREADY"]),
        (
            {"planning_config": PlanningConfig(max_steps=3, plan_prompt="{max_steps} steps for {description}")},
            ["THE PLAN"],
        ),
    ],
)
async def test_an_agent_plans_before_it_works(options, drafts):
    llm = ScriptedLLM([*drafts, "done"])
    assert (await agent(llm, **options).kickoff("Bake")).raw == "done"
    assert llm.requests[-1].messages[1]["content"].endswith("THE PLAN")
    assert ("3 steps for Bake" in llm.requests[0].messages[1]["content"]) == ("planning_config" in options)


async def test_a_batch_is_bounded_ordered_and_summed(server):
    active = peak = 0

    async def model(body):
        nonlocal active, peak
        peak = max(peak, active := active + 1)
        number = int(body["messages"][1]["content"].split()[0])
        await asyncio.sleep(0.02 / (number + 1))
        active -= 1
        return str(number)

    team = crew(agent(server.script(model).llm()), "{n}")
    outputs = await team.kickoff_for_each(inputs=[{"n": n} for n in range(12)], max_concurrency=3)

    assert [(output.raw, output.token_usage.total_tokens) for output in outputs] == [(str(n), 15) for n in range(12)]
    assert (outputs.token_usage.total_tokens, peak <= 3) == (180, True)


def test_one_failing_input_loses_no_other_result(checkpoint):
    team = crew(agent(lambda messages: "ok"), "{n}", checkpoint=checkpoint)
    inputs = [{"n": 0}, {"m": 1}, {"n": 2}]

    with pytest.raises(BatchError, match="1 of 3 inputs failed, the first being number 1") as raised:
        team.kickoff_for_each_sync(inputs, run_id="b")

    assert [getattr(result, "run_id", None) for result in raised.value.results] == ["b-0", None, "b-2"]
    assert isinstance(team.kickoff_for_each_sync(inputs, return_exceptions=True)[1], ConfigurationError)


async def test_callbacks_run_in_order_once_each_even_across_a_resume(checkpoint):
    calls = []

    async def on_task(output):
        calls.append(f"task {output.raw}")

    def before(inputs):
        calls.append("before")
        return {**inputs, "stamp": len(calls)}

    def after(output):
        calls.append("after")
        output.raw += "!"

    worker = agent(ScriptedLLM([ToolCall("act"), "a", LLMError("down"), "b"]), tool(lambda: "r", name="act"))
    team = Crew(
        tasks=[Task(description="1", agent=worker, callback=on_task), Task(description="At {stamp}", agent=worker)],
        step_callback=lambda step: calls.append(f"{step.type} {step.output}"),
        task_callback=on_task,
        before_kickoff_callbacks=[before],
        after_kickoff_callbacks=[after],
        checkpoint=checkpoint,
    )
    with pytest.raises(LLMError):
        await team.kickoff(run_id="r")

    outputs = [await team.resume("r"), await team.resume("r")]

    assert calls == ["before", "tool r", "final a", "task a", "final b", "task b", "after"]
    assert [(output.raw, output.tasks_output[1].description) for output in outputs] == [("b!", "At 1")] * 2


async def test_after_kickoff_may_return_anything_and_a_callbacks_exception_is_raised():
    worker = agent(lambda messages: "ok")
    assert await crew(worker, after_kickoff_callbacks=[lambda output: len(output.raw)]).kickoff() == 2
    with pytest.raises(ZeroDivisionError):
        await crew(worker, task_callback=lambda output: 1 / 0).kickoff()


async def test_a_callbacks_edit_is_still_there_on_resume(checkpoint):
    llm = ScriptedLLM(["a", LLMError("down"), "b"])
    team = crew(agent(llm), "1", "2", checkpoint=checkpoint, task_callback=lambda o: setattr(o, "raw", o.raw.upper()))
    with pytest.raises(LLMError):
        await team.kickoff(run_id="r")
    assert [task.raw for task in (await team.resume("r")).tasks_output] == ["A", "B"]


@pytest.mark.parametrize("prompt", ["Aim for [{expected_output}]", "[{expected_output}] {description} in {max_steps}"])
async def test_a_plan_prompt_of_your_own_loses_neither_the_task_nor_the_limit(prompt):
    llm = ScriptedLLM(["THE PLAN", "done"])
    baker = agent(llm, planning_config=PlanningConfig(max_steps=7, plan_prompt=prompt))
    await Crew(tasks=[Task(description="Bake", expected_output="A {food}", agent=baker)]).kickoff({"food": "pie"})

    request = llm.requests[0].messages[1]["content"]
    assert [request.count(text) for text in ("[A pie]", "Bake", "7")] == [1, 1, 1]
