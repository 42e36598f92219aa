"""Azure OpenAI: OpenAI's two protocols, at other addresses and with another header for the key."""

import re

from yarl import URL

from crewrt.llm.model import LLM
from crewrt.providers.openai_chat import OpenAIChat
from crewrt.providers.openai_responses import OpenAIResponses
from crewrt.providers.openai_style import OpenAIStyle

DEPLOYMENT_VERSION = "2024-10-21"
"""For an address that names a deployment, since that form has no default."""

_VERSION_VARIABLES = ("AZURE_API_VERSION", "AZURE_OPENAI_API_VERSION", "OPENAI_API_VERSION")
_OTHER_MAKERS = re.compile(r"mi(ni)?stral|codestral|deepseek|llama|phi-|grok|cohere|kimi", re.IGNORECASE)
_ADDRESS = re.compile(
    r"(?P<root>.*?)(/openai(?P<v1>/v1)?(/deployments/(?P<deployment>[^/]+))?)?(/chat/completions|/responses)?/*"
)


class _Azure(OpenAIStyle):
    date = ""
    """The API version, if it is one of the dated ones that came before v1."""

    def headers(self, llm: LLM, key: str) -> dict[str, str]:
        if key and key == llm.variable("AZURE_OPENAI_AD_TOKEN", "AZURE_AD_TOKEN"):
            return {"Authorization": f"Bearer {key}"}
        return {"api-key": key} if key else {}

    def address(self, llm: LLM, base: URL, *, stream: bool) -> URL:
        given = _ADDRESS.fullmatch(base.path)
        assert given is not None
        root, deployment = given["root"], given["deployment"]
        version = llm.api_version or base.query.get("api-version") or llm.variable(*_VERSION_VARIABLES) or ""
        self.date = version if version[:4].isdigit() and not given["v1"] else ""
        if self.operation == "/responses":
            self.model = deployment or self.model
            self.date = self.date if self.date >= "2025-03" else ""  # earlier versions have no Responses
            path = f"{root}/openai"
        else:
            self.date = self.date or (DEPLOYMENT_VERSION if deployment else "")
            path = f"{root}/openai/deployments/{deployment or self.model}"
        url = base.with_path((path if self.date else f"{root}/openai/v1") + self.operation, keep_query=True)
        if self.date or version == "preview":
            return url.update_query({"api-version": self.date or version})
        return url.without_query_params("api-version")


class AzureChat(_Azure, OpenAIChat):
    def serves_openai_model(self) -> bool:
        return not _OTHER_MAKERS.search(self.model)  # a deployment can have any name

    def takes_new_options(self) -> bool:
        return not self.date or self.date >= "2024-09"


class AzureResponses(_Azure, OpenAIResponses):
    pass
