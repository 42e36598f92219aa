import pytest

from crewrt.errors import ConfigurationError
from crewrt.tools import get_tools
from tests.builders import python


def defining(*names):
    return "from crewrt import tool\n" + "".join(f"@tool\ndef {name}():\n    return {name!r}\n" for name in names)


def write(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, source in files.items():
        (folder / f"{name}.py").write_text(source, encoding="utf-8")
    return folder


def test_tools_come_by_file_then_as_written(tmp_path):
    shared = "from .math import zebra\nfrom crewrt.tools import FileReadTool\nread = FileReadTool(name='read')"
    write(
        tmp_path, math=defining("zebra", "ant", "_own") + "def plain(): ...", web=shared, _draft="1/0", a=defining("b")
    )

    tools = get_tools(tmp_path)

    assert [tool.name for tool in tools] == ["b", "zebra", "ant", "read"]
    assert tools[1].run() == "zebra"
    assert get_tools(".") == tools


def test_folders_with_the_same_file_names_stay_apart(tmp_path):
    folders = [write(tmp_path / name, main=defining(name)) for name in ("one", "two")]

    assert [get_tools(folder)[0].name for folder in folders] == ["one", "two"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a": defining("same"), "b": defining("same")}, r"a\.py and b\.py"),
        ({"bad": "def ("}, r"bad\.py failed to load. SyntaxError"),
        ({"a": "import sibling", "sibling": ""}, r"from \. import sibling"),
        ({"a": "def plain(): ..."}, "Mark functions with @tool"),
    ],
)
def test_errors_name_the_file_and_the_fix(tmp_path, files, message):
    with pytest.raises(ConfigurationError, match=message):
        get_tools(write(tmp_path, **files))


def test_a_missing_folder_is_an_error():
    with pytest.raises(ConfigurationError, match="there is none"):
        get_tools("missing")


async def test_importing_the_package_loads_no_client():
    code = "import sys; from crewrt.tools import MCPServer, calculate; print({'aiohttp', 'mcp'} & {*sys.modules})"

    assert await python("-c", code) == (0, "set()\n", "")
