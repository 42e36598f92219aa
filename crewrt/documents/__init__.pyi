from crewrt.knowledge.loaders import (
    Chunk as Chunk,
    FileLoader as FileLoader,
    Loader as Loader,
    StringLoader as StringLoader,
)
from crewrt.knowledge.reading import DocumentError as DocumentError

from .mapper import MapLLM as MapLLM
from .output import (
    ChunkCompletedEvent as ChunkCompletedEvent,
    ChunkStartedEvent as ChunkStartedEvent,
    MapOutput as MapOutput,
    ReduceOutput as ReduceOutput,
    ReduceState as ReduceState,
)
from .pull import pull_tool as pull_tool
from .templates import TEMPLATES as TEMPLATES, Template as Template
