"""Load a project's `.env`."""

import os
import stat
from io import StringIO
from pathlib import Path

from dotenv import load_dotenv

from crewrt.errors import ConfigurationError
from crewrt.yaml_files import read_text


def load_env(folder: Path = Path()) -> None:
    """Load the nearest `.env` in or above the folder. A variable that is set already stays as it is."""
    if os.environ.get("PYTHON_DOTENV_DISABLED", "").lower() in ("1", "true", "t", "yes", "y"):
        return
    folder = folder.resolve()
    for place in (folder, *folder.parents):
        if os.path.isfile(place / ".env") and not _is_planted(place / ".env"):
            try:
                load_dotenv(stream=StringIO(read_text(place / ".env")))
            except UnicodeEncodeError as error:
                raise ConfigurationError(
                    f"{place / '.env'} has a value that an {error.encoding} environment can't hold. Set PYTHONUTF8=1."
                ) from None
            return


def _is_planted(file: Path) -> bool:
    """Anyone could put one in /tmp, and with a base URL in it get the keys of all who work below."""
    is_ours = not hasattr(os, "geteuid") or file.lstat().st_uid in (0, os.geteuid())
    return not is_ours and bool(file.parent.stat().st_mode & stat.S_IWOTH)
