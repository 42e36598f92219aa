"""Who hears each class of event."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from threading import Lock
from typing import Any

from blinker import Signal

from crewrt.events.delivery import Handler


@dataclass(slots=True, eq=False, repr=False)
class Receivers:
    """Each kind in the order of registration."""

    awaited: tuple[Handler, ...]
    threaded: tuple[Handler, ...]
    immediate: tuple[Callable[[Any], None], ...]

    def __add__(self, other: Receivers) -> Receivers:
        return Receivers(self.awaited + other.awaited, self.threaded + other.threaded, self.immediate + other.immediate)


class Registry:
    def __init__(self) -> None:
        self.size = 0
        self._signal = Signal()
        self._lock = Lock()
        self._by_class: dict[type, Receivers | None] = {}

    def connect(self, receiver: Any, classes: tuple[type, ...]) -> None:
        with self._lock:
            for cls in classes:
                self._signal.connect(receiver, sender=cls, weak=False)
            self._changed()

    def disconnect(self, receiver: Any) -> None:
        with self._lock:
            self._signal.disconnect(receiver)
            self._changed()

    def clear(self) -> None:
        self._signal = Signal()
        self._changed()

    def receivers(self, cls: type) -> Receivers | None:
        known = self._by_class
        if cls not in known:
            with self._lock:
                known[cls] = self._gather(cls)
        return known[cls]

    def handlers_calling(self, function: Callable[..., Any], cls: type) -> list[Handler]:
        found = self.receivers(cls)
        return [each for each in found.awaited + found.threaded if each.function == function] if found else []

    def _gather(self, cls: type) -> Receivers | None:
        """blinker keeps no order and knows no subclasses."""
        matching: set[Any] = {each for base in cls.__mro__ for each in self._signal.receivers_for(base)}
        if not (ordered := sorted(matching, key=attrgetter("order"))):
            return None
        handlers = [each for each in ordered if isinstance(each, Handler)]
        return Receivers(
            awaited=tuple(each for each in handlers if each.is_async),
            threaded=tuple(each for each in handlers if not each.is_async),
            immediate=tuple(each for each in ordered if not isinstance(each, Handler)),
        )

    def _changed(self) -> None:
        self._by_class = {}
        self.size = len(self._signal.receivers)
