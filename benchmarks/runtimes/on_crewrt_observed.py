"""The same Crew with a handler for every event, chunks too. Events are built only when someone listens."""

from benchmarks.runtimes.on_crewrt import agent, batcher, chain, managed, streamer
from crewrt.events import BaseEvent, event_bus

__all__ = ["agent", "batcher", "chain", "managed", "streamer"]


@event_bus.on(BaseEvent)
async def hear(event):
    pass
