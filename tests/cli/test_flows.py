"""`crewrt run` and `crewrt plot` on flows, as processes."""

import json
import shlex
from pathlib import Path

import pytest

from tests.builders import python

APP = """
from crewrt.flow import Flow, HumanFeedbackPending, human_feedback, listen, start

print("loading")

def hand_off(context, flow):
    raise HumanFeedbackPending(context=context)

class Review(Flow):
    @start()
    @human_feedback("Good?", emit=["approved", "rejected"], provider=hand_off)
    def draft(self):
        print("drafting")
        return "On " + self.state["topic"]

    @listen("approved")
    def publish(self):
        return {"published": self.last_human_feedback.output}
"""
RETURNING = """
from crewrt.flow import Flow, start

class One(Flow):
    @start()
    def tasks(self):
        return {}

flow = One()
"""


async def crewrt(*arguments):
    return await python("-m", "crewrt", *arguments)


def printed_command(text, containing):
    return next(shlex.split(line)[1:] for line in text.splitlines() if "  crewrt" in line and containing in line)


async def test_a_paused_flow_is_answered_and_resumed_with_the_printed_commands():
    Path("app.py").write_text(APP, encoding="utf-8")

    code, out, err = await crewrt("run", "app.py", "-i", "topic=bees")

    assert (code, out, "On bees" in err, "Method draft" in err) == (3, "", True, True), err
    assert (await crewrt(*printed_command(err, "--text")[:-1], "approved"))[0] == 0
    code, out, err = await crewrt(*printed_command(err, "--resume"))
    assert (code, "drafting" in err) == (0, False), err
    assert json.loads(out) == {"published": "On bees"}


@pytest.mark.parametrize(("value", "printed"), [("None", ""), ("0", "0\n"), ("'text'", "text\n"), ("[]", "[]\n")])
async def test_a_flow_instance_may_return_anything(value, printed):
    Path("flow.py").write_text(RETURNING.format(value), encoding="utf-8")

    code, out, err = await crewrt("run")

    assert (code, out) == (0, printed), err


async def test_a_result_that_json_has_no_form_for_is_given_as_text():
    Path("flow.py").write_text(RETURNING.format("bytes([255])"), encoding="utf-8")

    code, out, err = await crewrt("run", "--json", "--no-checkpoint")

    assert (code, json.loads(out)["output"]) == (0, r"b'\xff'"), err


async def test_plot_draws_a_class_without_making_or_running_it():
    Path("app.py").write_text(APP + "\n    def __init__(self, client): ...\n", encoding="utf-8")

    assert await crewrt("plot", "app.py") == (0, "Wrote flow.html.\n", "loading\n")
    assert "<h1>Review</h1>" in Path("flow.html").read_text("utf-8")
    assert (await crewrt("plot", "app.py:Review", "--mermaid"))[1].startswith("flowchart TD\n")


async def test_plot_says_what_is_wrong():
    Path("app.py").write_text(APP + "\nfrom crewrt import Agent\nclerk = Agent(role='Clerk')\n", encoding="utf-8")

    for arguments, message in [(["app.py:clerk"], "is not a flow"), (["app.py", "-o", "no/f.html"], "Can't write")]:
        code, _, err = await crewrt("plot", *arguments)
        assert (code, message in err, "Traceback" in err) == (1, True, False), err


async def test_a_question_from_a_method_pauses_a_run_that_has_no_terminal():
    Path("flow.py").write_text(RETURNING.format("self.ask('Name?')"), encoding="utf-8")

    code, _, err = await crewrt("run")

    assert (code, "Name?" in err) == (3, True), err
    await crewrt(*printed_command(err, "--text")[:-1], "Ada")
    assert (await crewrt(*printed_command(err, "--resume")))[:2] == (0, "Ada\n")
