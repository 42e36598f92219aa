from crewrt.agents.cache import InMemoryToolCache as InMemoryToolCache
from crewrt.agents.context import ToolContext as ToolContext
from crewrt.agents.tools import (
    BaseTool as BaseTool,
    StructuredTool as StructuredTool,
    ToolConfirmation as ToolConfirmation,
    tool as tool,
)
from crewrt.tools.calculator import (
    add as add,
    calculate as calculate,
    divide as divide,
    multiply as multiply,
    subtract as subtract,
)
from crewrt.tools.clock import (
    format_date as format_date,
    get_current_time as get_current_time,
    get_timestamp as get_timestamp,
)
from crewrt.tools.errors import ToolError as ToolError
from crewrt.tools.files import (
    DirectoryReadTool as DirectoryReadTool,
    FileReadTool as FileReadTool,
    FileWriterTool as FileWriterTool,
    file_tools as file_tools,
)
from crewrt.tools.firecrawl import (
    FirecrawlCrawlWebsiteTool as FirecrawlCrawlWebsiteTool,
    FirecrawlScrapeWebsiteTool as FirecrawlScrapeWebsiteTool,
    FirecrawlSearchTool as FirecrawlSearchTool,
    firecrawl_crawl as firecrawl_crawl,
    firecrawl_scrape as firecrawl_scrape,
    firecrawl_search as firecrawl_search,
)
from crewrt.tools.keys import get_api_key as get_api_key, set_api_key as set_api_key
from crewrt.tools.loading import get_tools as get_tools
from crewrt.tools.mcp_server import MCPServer as MCPServer
from crewrt.tools.pages import ScrapeWebsiteTool as ScrapeWebsiteTool, fetch_page as fetch_page
from crewrt.tools.serper import SerperDevTool as SerperDevTool, serper_search as serper_search
