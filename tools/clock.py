"""The time now, and dates in any zone and format."""

import re
import time
from datetime import UTC, datetime, tzinfo
from typing import Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from crewrt.agents.tools import tool
from crewrt.tools.errors import ToolError

Unit = Literal["seconds", "milliseconds"]

_PER_SECOND = {"seconds": 1, "milliseconds": 1000}
_FORMATS = {"date": "%Y-%m-%d", "time": "%H:%M:%S", "long": "%A, %d %B %Y, %H:%M:%S %Z"}
# Digits such as 20240115, 2024 or 202401151030 are a date, far more often than a Unix time in 1970 or 8383.
_DATE = re.compile(r"(19|20)\d{6}")
_DATE_LIKE = re.compile(r"(19|20)(\d{2}|\d{4}|\d{10}|\d{12})")


@tool(idempotent=True, cache=False)
def get_current_time(timezone: str = "UTC", format: str = "iso") -> str:
    """Get the date and time now.

    Args:
        timezone: An IANA name, such as America/New_York.
        format: iso, date, time, long, or a strftime pattern.
    """
    return _format(datetime.now(_zone(timezone)), format)


@tool(idempotent=True, cache=False)
def get_timestamp(unit: Unit = "seconds") -> int:
    """Get the Unix time now."""
    return int(time.time() * _PER_SECOND[unit])


@tool(idempotent=True)
def format_date(timestamp: float | str, format: str = "iso", timezone: str = "UTC", unit: Unit = "seconds") -> str:
    """Write a moment in a given format and time zone.

    Args:
        timestamp: A Unix time, or an ISO 8601 date. One with no offset is taken to be in `timezone`.
        format: iso, date, time, long, or a strftime pattern.
        timezone: An IANA name, such as America/New_York.
        unit: What a Unix time counts.
    """
    zone = _zone(timezone)
    text = timestamp.strip() if isinstance(timestamp, str) else str(timestamp).removesuffix(".0")
    if unit == "seconds" and _DATE_LIKE.fullmatch(text):
        raise ToolError(
            f"{text} looks like a date. Write it in ISO 8601, such as 2024-01-15 or 2024-01-15T10:30. "
            f"If it is a Unix time, check `unit`, or write it as the string '{text}.0'."
        )
    try:
        if _DATE.fullmatch(text) or (isinstance(timestamp, str) and not re.fullmatch(r"-?\d*\.?\d+", text)):
            moment = datetime.fromisoformat(text)
            moment = moment.astimezone(zone) if moment.tzinfo else moment.replace(tzinfo=zone)
        else:
            moment = datetime.fromtimestamp(float(timestamp) / _PER_SECOND[unit], zone)
    except ValueError, OverflowError, OSError:
        raise ToolError(f"{timestamp!r} is neither an ISO 8601 date nor a Unix time in {unit}. Check `unit`.") from None
    return _format(moment, format)


def _zone(name: str) -> tzinfo:
    try:
        return UTC if name.upper() == "UTC" else ZoneInfo(name)
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise ToolError(f"There is no time zone {name!r}. Use an IANA name, such as Europe/Paris.") from None


def _format(moment: datetime, format: str) -> str:
    if format.lower() == "iso":
        return moment.isoformat(timespec="seconds")
    pattern = _FORMATS.get(format.lower(), format)
    if "%" not in pattern:
        raise ToolError(f"There is no format {format!r}. Use iso, date, time, long, or a pattern such as %d/%m/%Y.")
    return moment.strftime(pattern)
