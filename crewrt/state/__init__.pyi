from .config import CheckpointConfig as CheckpointConfig
from .graph import EventNode as EventNode, EventRecord as EventRecord
from .history import RuntimeState as RuntimeState, StepInfo as StepInfo
from .jsonl import JsonProvider as JsonProvider
from .postgres import PostgresProvider as PostgresProvider
from .sqlite import SqliteProvider as SqliteProvider
from .store import (
    CheckpointProvider as CheckpointProvider,
    DocumentWrite as DocumentWrite,
    RunInfo as RunInfo,
    Store as Store,
)
