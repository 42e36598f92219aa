"""Where a model is and which key it takes, and what to say when it can't be reached."""

import re
from collections.abc import Mapping
from contextlib import suppress

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from crewrt.errors import LLMConfigurationError, LLMConnectionError, LLMError
from crewrt.llm.model import LLM, without_secrets
from crewrt.llm.registry import Vendor
from crewrt.providers.failures import cut_off
from crewrt.providers.transport import Endpoint, OverdueError, connect_timeout

_CHECK_SERVER = "Check that the server is running and base_url is right."
_MASKED_KEY = re.compile(r"[\w-]{0,200}\*{3,}[\w-]*")


class Remote:
    def __init__(self, llm: LLM, vendor: Vendor) -> None:
        base_url = (llm.base_url or llm.variable(*vendor.url_variables) or vendor.base_url).strip()
        if not base_url:
            raise LLMConfigurationError(
                f"The model {llm.model!r} needs an address. Set base_url= or {vendor.url_variables[0]}."
            )
        self.base = base = _parse_url(base_url)
        self.is_official = base.host == URL(vendor.base_url).host or (
            vendor.name == "azure" and (base.host or "").endswith(".azure.com")
        )
        key = ((llm.api_key and llm.api_key.get_secret_value()) or llm.variable(*vendor.key_variables) or "").strip()
        self.key = "" if base.user else key
        self.key_hint = f"api_key= or {vendor.key_variables[0]}" if vendor.key_variables else "api_key="
        self._timeouts = llm.timeout, llm.total_timeout
        self._headers = {name: value.get_secret_value() for name, value in llm.default_headers.items()}
        if not key and vendor.needs_key and self.is_official and not self._headers:
            raise LLMConfigurationError(f"The model {llm.model!r} needs an API key. Set {self.key_hint}.")
        in_query = [value for name, value in base.query.items() if name != "api-version"]
        secrets = (key, base.password, *in_query, *self._headers.values())
        self._secrets = [secret for secret in secrets if secret and len(secret) >= 8]

    def endpoint(self, url: URL, protocol_headers: Mapping[str, str]) -> Endpoint:
        headers = CIMultiDict({"Content-Type": "application/json", "User-Agent": "crewrt"})
        headers.update(protocol_headers)
        headers.update(self._headers)
        if not all(name.isprintable() and value.isprintable() for name, value in headers.items()):
            raise LLMConfigurationError(f"A key or header holds a line break or the like. Check {self.key_hint}.")
        return Endpoint(url, headers, *self._timeouts)

    def connection_error(self, who: str, error: Exception) -> LLMConnectionError:
        timeout, total_timeout = self._timeouts
        if isinstance(error, aiohttp.ClientPayloadError):
            return cut_off(who)
        if isinstance(error, OverdueError):
            advice = f"{who} had not finished its reply after {total_timeout} s. Ask for less, or raise total_timeout."
        elif isinstance(error, aiohttp.SocketTimeoutError):
            advice = f"{who} was silent for {timeout} s. Try again, or raise its timeout."
        elif isinstance(error, aiohttp.ConnectionTimeoutError):
            advice = f"Could not reach {who} within {connect_timeout(timeout):g} s. {_CHECK_SERVER}"
        else:
            cause = error.message if isinstance(error, aiohttp.ClientResponseError) else error
            advice = f"Could not reach {who}: {cause}. {_CHECK_SERVER}"
        return LLMConnectionError(advice, retryable=not isinstance(error, aiohttp.ClientSSLError | OverdueError))

    def scrub(self, error: LLMError) -> None:
        """Take out the secrets that the server repeated."""
        text = str(error)
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        error.args = (_MASKED_KEY.sub("[key]", text),)


def _parse_url(base_url: str) -> URL:
    with suppress(ValueError):
        if (url := URL(base_url)).scheme in ("http", "https") and url.host:
            return url
    raise LLMConfigurationError(
        f"base_url must look like 'http://localhost:8000/v1', but it is {without_secrets(base_url)!r}."
    )
