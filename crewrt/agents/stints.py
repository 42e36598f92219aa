"""The limits of an agent that has taken a conversation over. They count from the transfer, beside the first agent's."""

import asyncio
import math
from typing import TYPE_CHECKING

from crewrt.llm.budgets import Account, accounts_of

if TYPE_CHECKING:
    from crewrt.agents.loop import AgentRun


class Stint:
    def __init__(self, work: "AgentRun") -> None:
        self.agent = agent = work.agent
        is_capped = "max_iter" in agent.model_fields_set and "max_turns" not in work.brief.options
        self.rounds = agent.max_iter if is_capped else math.inf
        self.first_turn = work.turns
        """Of its latest try at an answer."""
        seconds = agent.max_execution_time
        self.deadline = seconds and asyncio.get_running_loop().time() + seconds
        self.account = agent.budget and Account(agent.budget, work.charges, since=len(work.charges))
        if self.account:
            work.run.has_budget = True
            accounts_of(work).append(self.account)


def next_stint(work: "AgentRun") -> Stint | None:
    if work.stint and work.stint.account:
        accounts_of(work).remove(work.stint.account)
    return None if work.agent is work.entry else Stint(work)
