from crewai.tools import BaseTool
from pydantic import BaseModel, Field


class PriceInput(BaseModel):
    query: str = Field(..., description="The product to price.")


class PriceTool(BaseTool):
    name: str = "Price Lookup"
    description: str = "Look up the list price of a product."
    args_schema: type[BaseModel] = PriceInput

    def _run(self, query: str) -> str:
        return f"<<price of {query}>>"
