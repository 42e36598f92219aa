"""Hooks, a confirmation, per-run context and session state on one agent."""

import asyncio

from crewrt import Agent, Result, Session, ToolConfirmation, ToolContext


async def greet(context: ToolContext) -> Result:
    """Greet the user by name."""
    theme = await context.session.get("theme") if context.session else "light"
    return Result(f"Hello, {context.context['name']}! Your theme is {theme}.", context={"greeted": True})


def delete_draft(name: str) -> str:
    """Delete a draft."""
    return f"Deleted {name}"


def confirm(tool_name, arguments, message):
    print(message, arguments)
    return arguments["name"].startswith("old")


assistant = Agent(
    name="Assistant",
    instructions="Be helpful.",
    tools=[greet, ToolConfirmation(delete_draft, "Really delete it?")],
    confirmation_handler=confirm,
    before_model=lambda call: print(f"sending {len(call.messages)} messages"),
    after_tool=lambda call: print(f"{call.tool_name}: {call.tool_result}"),
)


async def main():
    session = Session()
    await session.set("theme", "dark")
    reply = await assistant.kickoff("Greet me, then delete old-plan.", session=session, context={"name": "Ann"})
    print(reply.raw, reply.context)


if __name__ == "__main__":
    asyncio.run(main())
