from .app import create_app as create_app
from .callers import Caller as Caller
from .settings import ServerSettings as ServerSettings
from .streams import SSE_HEADERS as SSE_HEADERS, json_events as json_events, sse_events as sse_events
