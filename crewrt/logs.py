"""The library's logger: structlog over the standard `crewrt` logger, whose level and handlers are the app's to set."""

import logging
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from structlog.stdlib import BoundLogger

standard_logger = logging.getLogger("crewrt")


@cache
def logger() -> "BoundLogger":
    import structlog  # 50 ms, so not before there is something to log

    processors: list[structlog.typing.Processor] = [
        structlog.stdlib.filter_by_level,
        structlog.contextvars.merge_contextvars,
        structlog.processors.format_exc_info,
        structlog.processors.LogfmtRenderer(key_order=["event"], bool_as_flag=False),
    ]
    return structlog.stdlib.BoundLogger(standard_logger, processors, {})
