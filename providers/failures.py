"""Turn a provider's error, in whichever envelope, into a typed one that says what to do."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from crewrt.errors import ContextWindowError, LLMAuthenticationError, LLMConnectionError, LLMError, LLMRateLimitError

_NO_CREDIT = re.compile(
    r"insufficient_quota|credit_balance_exhausted|organization_usage_limit_exceeded|spend_limit_(exceeded|reached)"
    r"|credit balance is too low"
)
_OVERFLOW = re.compile(
    r"context_length_exceeded|exceeds the context window|prompt (is )?too long|maximum context length"
    r"|exceed_context_size_error|too_many_prompt_tokens|exceeds the maximum number of tokens"
    r"|reduce the length of the messages",
    re.IGNORECASE,
)
_BAD_KEY = re.compile(r"(incorrect|invalid|wrong) api[ _]key|api[ _]key (is )?not valid|API_KEY_INVALID", re.IGNORECASE)
# What an error inside a 200 reply would have been, had it come with a status.
_STATUS_OF_TYPE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "invalid_prompt": 400,
    "invalid_image": 400,
}


class ErrorInReply(Exception):
    """A body or an event holds an error, whatever the HTTP status was."""

    def __init__(self, body: Any) -> None:
        self.body = body


def cut_off(who: str) -> LLMConnectionError:
    return LLMConnectionError(
        f"The reply from {who} was cut off before its end. Try again, or raise max_retries; "
        "if it keeps happening, check for a proxy that closes long responses.",
        retryable=True,
    )


def provider_error(who: str, status: int, headers: Mapping[str, str], body: Any, key_hint: str) -> LLMError:
    if isinstance(body, list) and body:
        body = body[0]
    detail = body.get("error") or body if isinstance(body, dict) else body
    code = status if status >= 300 else _inner_status(detail)
    everything = str(detail)
    said = f"{who} answered {f'HTTP {status}' if status >= 300 else 'with an error'}: {_message(detail)}"
    if code == 402 or _NO_CREDIT.search(everything):
        return LLMRateLimitError(f"{said} Add credit or raise the account's limit.", status=code)
    if code in (401, 403) or (code == 400 and _BAD_KEY.search(everything)):
        return LLMAuthenticationError(f"{said} Check {key_hint}.", status=code)
    if code != 429 and _OVERFLOW.search(everything):
        return ContextWindowError(f"{said} Send less, or use a model with a larger context window.", status=code)
    # On tool_use_failed the model wrote a bad call, and another sample may be good.
    retryable = code in (408, 409, 429) or code >= 500 or "tool_use_failed" in everything
    retryable = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), retryable)
    cls = LLMRateLimitError if code == 429 else LLMError
    wait = _retry_after(headers, everything) if status >= 300 else None
    return cls(f"{said} {_advice(code)}".strip(), status=code, retryable=retryable, retry_after=wait)


def _advice(status: int) -> str:
    if status == 429:
        return "Send fewer requests at once, or raise max_retries."
    if status == 404:
        return "Check the model's name and base_url."
    if status >= 500:
        return "Try again later, or raise max_retries."
    return "Redirects are not followed: set base_url to the final address." if status < 400 else ""


def _inner_status(detail: Any) -> int:
    if not isinstance(detail, dict):
        return 500
    codes = (str(detail.get(name)) for name in ("status_code", "code", "status"))
    number = next((int(code) for code in codes if re.fullmatch(r"[45]\d\d", code)), None)
    return number or _STATUS_OF_TYPE.get(str(detail.get("code"))) or _STATUS_OF_TYPE.get(str(detail.get("type")), 500)


def _message(detail: Any) -> str:
    text = detail
    if isinstance(detail, dict):
        text = detail.get("message") or detail.get("detail") or detail
        if isinstance(metadata := detail.get("metadata"), dict) and metadata.get("raw"):
            text = f"{text} ({metadata['raw']})"
    elif isinstance(detail, str) and detail.lstrip().startswith("<"):
        text = " ".join(re.sub(r"<[^<>]*>", " ", detail[:20_000]).split())
    text = str(text).strip()[:2000] or "(no message)"
    return text if text.endswith((".", "?", "!")) else text + "."


def _retry_after(headers: Mapping[str, str], body: str) -> float | None:
    for name, scale in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            if (seconds := float(headers[name]) * scale) > 0:
                return seconds
    with suppress(KeyError, OverflowError, ValueError):
        return max(parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(), 0)
    in_body = re.search(r"'retryDelay': '(\d+(?:\.\d+)?)s'", body)
    return float(in_body[1]) if in_body else None
