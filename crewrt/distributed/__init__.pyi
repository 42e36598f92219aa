from .fleet import Fleet as Fleet
from .remote import RemoteRun as RemoteRun, RunFailedError as RunFailedError, RunResult as RunResult
from .worker import run_worker as run_worker
