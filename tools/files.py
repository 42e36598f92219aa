"""Read, write and list files inside one folder."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from uuid import uuid4

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from crewrt.agents.tools import BaseTool
from crewrt.tools.errors import ToolError

if TYPE_CHECKING:
    AnyPath = Any  # a checker would refuse the text that the field may be given
else:
    AnyPath = Path

_IMPORTED = (".py", ".pyw", ".pth")
_NEVER_REPLACES = "This tool was given no base_dir, so it replaces no file. Choose another name."


class _FolderTool(BaseTool):
    base_dir: Annotated[AnyPath, AfterValidator(lambda path: path.expanduser().absolute())] = Field(
        default_factory=Path.cwd
    )
    """The folder that the model's paths are relative to, and can't leave."""
    allow_hidden: bool = False
    """Whether names that start with a dot, such as `.env` and `.git`, are within reach."""
    cache: Any = False
    """A crew's cache would skip a repeated write, and answer a read with what the file held before."""

    def _confine(self, given: str | Path, folder: Path | None = None) -> Path:
        root = Path(os.path.realpath(folder or self.base_dir))
        if "\0" in str(given):
            raise ToolError("A path can't hold a null character.")
        path = Path(os.path.realpath(root / given))
        # realpath gives up at a loop of links, and what it returns then may still hold links.
        if not path.is_relative_to(root) or path != Path(os.path.realpath(path)):
            raise ToolError(f"{str(given)!r} is outside the folder that this tool may use.")
        if any(map(self._hides, path.relative_to(root).parts)):
            raise ToolError(f"{str(given)!r} is hidden, and this tool may not use hidden files.")
        return path

    def _hides(self, name: str) -> bool:
        return name.startswith(".") and not self.allow_hidden


class FileReadTool(_FolderTool):
    name: str = "Read a file's content"
    description: str = "Read a text file, or some of its lines."
    idempotent: bool = True
    file_path: AnyPath | None = None
    """The file to read when the model names none. It may be anywhere."""
    encoding: str = "utf-8-sig"
    max_bytes: int = Field(default=5 * 2**20, gt=0)

    def __init__(self, file_path: str | os.PathLike[str] | None = None, **fields: Any) -> None:
        super().__init__(**fields, **({"file_path": file_path} if file_path else {}))
        if self.file_path and "description" not in fields:
            self.description += f" With no file_path, it reads {self.file_path}"

    def _run(
        self,
        file_path: str | None = None,
        start_line: Annotated[int | None, Field(ge=1, description="The first line is 1.")] = 1,
        line_count: Annotated[int | None, Field(ge=1)] = None,
    ) -> str:
        if self.file_path and (not file_path or Path(file_path) == self.file_path):
            path, file_path = self.base_dir / self.file_path.expanduser(), str(self.file_path)
        elif file_path:
            path = self._confine(file_path)
        else:
            raise ToolError("Give the file_path to read.")
        with _explained(file_path):
            if not path.is_file():  # opening a pipe would block for ever
                raise ToolError(f"There is no file {file_path!r}.")
            if path.stat().st_size > self.max_bytes:
                raise ToolError(f"{file_path!r} is over the limit of {self.max_bytes:,} bytes.")
            skipped = (start_line or 1) - 1
            with path.open(encoding=self.encoding) as stream:
                text = "".join(islice(stream, skipped, skipped + line_count if line_count else None))
        if skipped and not text:
            raise ToolError(f"{file_path!r} ends before line {start_line}.")
        return text


class FileWriterTool(_FolderTool):
    name: str = "File Writer Tool"
    description: str = "Write text to a file. Missing folders are made. To replace a file, set overwrite."
    encoding: str = "utf-8"
    max_bytes: int = Field(default=5 * 2**20, gt=0)

    def _run(self, filename: str, content: str, directory: str | None = None, overwrite: bool = False) -> str:
        given = os.path.join(directory or "", filename)
        path = self._confine(given)
        # The working directory tends to hold the program and its user's files.
        is_own_folder = "base_dir" in self.model_fields_set
        if not is_own_folder and path.suffix.lower() in _IMPORTED:
            raise ToolError("This tool was given no base_dir, so it writes no file that Python would import.")
        with _explained(given):
            data = content.encode(self.encoding)
            if len(data) > self.max_bytes:
                raise ToolError(f"The content is over the limit of {self.max_bytes:,} bytes.")
            if path.is_dir() or path == self._confine("."):
                raise ToolError(f"{given!r} is a folder. Name a file in it.")
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                _write_whole(path, data, overwrite=overwrite and is_own_folder)
            except FileExistsError:
                fix = "Set overwrite to replace it." if is_own_folder else _NEVER_REPLACES
                raise ToolError(f"{given!r} exists already. {fix}") from None
        return f"Wrote {len(data):,} bytes to {given}"


class AnyFolder(BaseModel):
    directory: str = Field(default=".", description="The folder to list.")


class FixedFolder(BaseModel):
    model_config = ConfigDict(extra="forbid")


class DirectoryReadTool(_FolderTool):
    name: str = "List files in directory"
    description: str = "List the files in a folder and in the folders below it."
    idempotent: bool = True
    directory: AnyPath | None = None
    """The one folder to list, which may be anywhere. Without it the model chooses."""
    max_entries: int = Field(default=1000, gt=0)

    def __init__(self, directory: str | os.PathLike[str] | None = None, **fields: Any) -> None:
        super().__init__(**fields, **({"directory": directory} if directory else {}))
        self.args_schema = self.args_schema or (FixedFolder if self.directory else AnyFolder)
        if self.directory and "description" not in fields:
            self.description += f" It lists {self.directory}"

    def _run(self, directory: str = ".") -> str:
        root = self.base_dir / self.directory.expanduser() if self.directory else self.base_dir
        folder, shown = self._confine(directory, root), Path(self.directory or "", directory)
        if not folder.is_dir():
            raise ToolError(f"There is no folder {str(shown)!r}.")
        found = islice(self._walk(folder, root), self.max_entries + 1)
        lines = [(shown / path.relative_to(folder)).as_posix() for path in found]
        if len(lines) > self.max_entries:
            lines[-1] = f"[There are more than these {self.max_entries:,} files.]"
        return "\n".join(lines) or "[There are no files.]"

    def _walk(self, folder: Path, root: Path) -> Iterator[Path]:
        for parent, folders, names in os.walk(folder):
            folders[:] = sorted(name for name in folders if not self._hides(name))
            for name in sorted(name for name in names if not self._hides(name)):
                with suppress(ToolError):  # a link that leads out
                    self._confine(Path(parent, name), root)
                    yield Path(parent, name)


def file_tools(
    folder: str | os.PathLike[str], *, read_only: bool = False, allow_hidden: bool = False
) -> list[BaseTool]:
    """`read_file`, `list_files` and `write_file`, confined to `folder`."""
    shared: dict[str, Any] = {"base_dir": folder, "allow_hidden": allow_hidden}
    readers: list[BaseTool] = [FileReadTool(name="read_file", **shared), DirectoryReadTool(name="list_files", **shared)]
    return readers if read_only else [*readers, FileWriterTool(name="write_file", **shared)]


def _write_whole(path: Path, data: bytes, *, overwrite: bool) -> None:
    draft = path.with_name(f".{uuid4().hex}.tmp")
    try:
        with draft.open("xb") as stream:
            with suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        # A link fails if the name is taken, so of two writers at once only one succeeds.
        (os.replace if overwrite else os.link)(draft, path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _explained(given: str) -> Iterator[None]:
    """Name the path as the model gave it, not as it is on this host."""
    try:
        yield
    except OSError as error:
        raise ToolError(f"{given!r} can't be used: {error.strerror}.") from None
    except UnicodeError:
        raise ToolError(f"The content of {given!r} is not text in this tool's encoding.") from None
