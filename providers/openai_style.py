"""What Chat Completions and Responses share."""

from typing import Any

from yarl import URL

from crewrt.llm.messages import Schema
from crewrt.llm.model import LLM
from crewrt.llm.schemas import closed_schema
from crewrt.providers.http import HttpProvider

FILTERED = "The provider's content filter stopped it."

_NOT_ENFORCED = frozenset({"default", "uniqueItems", "minLength", "maxLength", "format"})


class OpenAIStyle(HttpProvider):
    operation: str

    def address(self, llm: LLM, base: URL, *, stream: bool) -> URL:
        root = base.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/responses")
        if not root and not self.vendor.needs_key:  # Ollama's and vLLM's own docs give the bare host
            root = "/v1"
        return base.with_path(root + self.operation, keep_query=True)

    def headers(self, llm: LLM, key: str) -> dict[str, str]:
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        for header, variable in (("OpenAI-Organization", "OPENAI_ORG_ID"), ("OpenAI-Project", "OPENAI_PROJECT_ID")):
            if self.vendor.name == "openai" and (value := llm.variable(variable)):
                headers[header] = value
        return headers


def as_format(output: Schema) -> dict[str, Any]:
    strict = closed_schema(output.parameters, all_required=True, as_text=_NOT_ENFORCED)
    spec = {"name": output.name, "schema": strict or output.parameters, "strict": strict is not None}
    return {"type": "json_schema", "json_schema": spec}
