"""The other processes of test_durability.py."""

import asyncio
import itertools
import os
import shutil
import sys

from crewrt.rules import RulesWorkflow


async def edit(folder, name):
    wf = await RulesWorkflow.open(folder, create=True)
    for number in range(2):
        await wf.create_rule(path := f"{name}/{number}.md", {}, path)
        await wf.merge(await wf.create_pull_request([path], "why"))
        async with wf.change() as change:
            change.write("shared.md", path)


async def merge(folder, request, kill_at):
    wf = await RulesWorkflow.open(folder)
    os.environ |= {"KILL_AT": str(kill_at), "CALLS": f"{folder}.calls"}
    await wf.merge(request)


def merge_copies(folder, request):
    """Merge in copy n until the n-th call of git kills us. Forking saves starting Python for each."""
    for number in itertools.count(1):
        copy = shutil.copytree(folder, f"{folder}-{number}")
        if not os.fork():
            asyncio.run(merge(copy, request, number))
            os._exit(0)
        if not os.WIFSIGNALED(os.wait()[1]):
            return


if __name__ == "__main__":
    job, *arguments = sys.argv[1:]
    asyncio.run(edit(*arguments)) if job == "edit" else merge_copies(*arguments)
