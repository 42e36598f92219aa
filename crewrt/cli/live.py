"""A run's progress on a terminal: finished work scrolls by above a picture of what is going on."""

import sys
import time
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from crewrt import events
from crewrt.cli.view import View, tool_call
from crewrt.console import printable, shorten

TAIL_LINES = 6
_TAIL_CHARACTERS = 2000


class LiveView(View):
    """Text from models and tools goes only into `Text` objects, so none of it is read as markup."""

    def __init__(self) -> None:
        super().__init__()
        self._texts: dict[str, str] = {}
        self._console = Console(file=sys.stderr)
        self._live: Live | None = None

    def __enter__(self) -> Self:
        self.come_back()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.step_aside()
        super().__exit__(*exc_info)

    def hear(self, event: Any) -> None:
        if event.type in ("llm_stream_chunk", "llm_thinking_chunk"):
            self._texts[event.path] = (self._texts.get(event.path, "") + event.chunk)[-_TAIL_CHARACTERS:]
            return
        if event.type == "llm_stream_reset" or isinstance(event, events.StepEndedEvent):
            self._texts.pop(event.path, None)
        super().hear(event)

    def show(self, line: str, style: str) -> None:
        self._console.print(self._text(line, style))

    def step_aside(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    def come_back(self) -> None:
        # A new one each time: a restarted one would erase as many lines as it last drew, and with them the prompt.
        self._live = Live(console=self._console, get_renderable=self._picture, transient=True, refresh_per_second=10)
        self._live.start()

    def _picture(self) -> Group:
        """Called in rich's own thread, so it reads copies."""
        frames = "|/-\\" if self._console.options.ascii_only else "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
        spinner, rows = frames[int(time.time() * 10) % len(frames)], []
        working = [step for step in list(self.open.values()) if step.type in ("llm_call_started", "tool_usage_started")]
        room = max(self._console.height - 2, 1)
        tail = min(TAIL_LINES, room // max(len(working), 1) - 1)
        for step in working[:room]:
            doing = tool_call(step) if step.type == "tool_usage_started" else step.model
            who = shorten(step.agent_role or "Model", 40)
            rows.append(self._row(f"  {spinner} {who}: {doing} {time.time() - step.time:.0f}s", "cyan"))
            if tail > 0 and (text := self._texts.get(step.path, "").strip()):
                lines = self._text(text, "").wrap(self._console, max(self._console.width - 4, 10))
                rows += [self._row(f"    {line.plain}", "dim") for line in lines[-tail:]]
        return Group(*rows, self._row(f"{self.totals()}. Ctrl-C stops.", "dim"))

    def _row(self, text: str, style: str) -> Text:
        row = self._text(text, style)
        row.no_wrap, row.overflow = True, "crop"
        return row

    def _text(self, text: str, style: str) -> Text:
        encoding = self._console.encoding
        return Text(printable(text).encode(encoding, "replace").decode(encoding), style)
