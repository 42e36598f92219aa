"""YAML and .env files as people save them, and what is said about mistakes in them."""

import os
import re
import sys

import pytest

from crewrt import Agent, Task
from crewrt.errors import ConfigurationError
from crewrt.project import CrewProject, agent, llm, project_from_yaml, task
from tests.builders import python

AGENTS = "writer:\n  role: 作家 → ü\n  goal: >\n    Write\n    well\n"
TASKS = "notes:\n  description: Take notes\n  agent: writer\narticle:\n  description: Write\n  agent: writer\n"


@pytest.fixture
def save(tmp_path):
    def save(agents=AGENTS, tasks=TASKS, suffix="yaml"):
        (tmp_path / "config").mkdir(exist_ok=True)
        for name, text in (("agents", agents), ("tasks", tasks)):
            (tmp_path / f"config/{name}.{suffix}").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path

    return save


def project_in(folder):
    class Desk(CrewProject):
        base_directory = folder

        def unmarked(self): ...

        @llm
        def fast_llm(self):
            return "ollama/fast"

        @agent
        def writer(self):
            return Agent(config=self.agents_config["writer"])

        @task
        def notes(self):
            return Task(config=self.tasks_config["notes"])

        @task
        def article(self):
            return Task(config=self.tasks_config["article"])

    return Desk


@pytest.mark.parametrize("suffix", ["yaml", "yml"])
@pytest.mark.parametrize(
    "text",
    [
        AGENTS,
        "\ufeff" + AGENTS,
        AGENTS.replace("\n", "\r\n"),
        "---\n# a comment\n" + AGENTS.replace("ü", "ü  # another"),
        "shared: &shared\n  goal: >\n    Write well\nwriter:\n  <<: *shared\n  role: 作家 → ü\n  tools:\n",
        "title: &title 作家 → ü\n" + AGENTS.replace("作家 → ü", "*title"),
    ],
    ids=["plain", "bom", "crlf", "comments", "merge", "anchor"],
)
def test_each_way_to_save_a_file_gives_the_same_agent(save, text, suffix):
    folder = save(text, suffix=suffix)
    for writer in (project_in(folder)().writer(), *project_from_yaml(folder).agents):
        assert (writer.role, writer.goal) == ("作家 → ü", "Write well\n")


def test_names_and_prose_stay_as_written(save):
    tasks = "1:\n  description: 1.10\n  agent: no\n2:\n  description: yes\n  context: [1]\n"
    first, second = project_from_yaml(save("no:\n  role: 007\n", tasks)).tasks
    assert (first.description, first.agent.role, second.description, second.context) == ("1.10", "007", "yes", [first])


def test_context_may_name_a_later_entry(save):
    folder = save(tasks=TASKS.replace("notes\n", "notes\n  context: [article]\n"))
    for tasks in (project_in(folder)().tasks, project_from_yaml(folder).tasks):
        assert [one.name for one in tasks] == ["article", "notes"]


def test_a_new_instance_sees_an_edit(save):
    desk = project_in(save("writer:\n  role: A\n"))
    before = desk()
    save("writer:\n  role: B\n")
    assert (before.writer().role, desk().writer().role) == ("A", "B")


def test_an_unknown_key_warns_and_stays_readable(save):
    project = project_in(save(AGENTS + "  backstroy: Old\n"))()
    with pytest.warns(UserWarning, match=r"agents\.yaml, line 6, entry 'writer'.* Did you mean 'backstory'") as caught:
        project.writer()
    assert (len(caught), project.agents_config["writer"]["backstroy"]) == (1, "Old")


def test_a_repeated_key_is_refused_unless_nothing_is_lost(save):
    with pytest.raises(ConfigurationError, match=r"agents\.yaml, line 6: 'role' is on line 2 too"):
        project_from_yaml(save(AGENTS + "  role: Poet\n"))
    assert len(project_from_yaml(save(AGENTS + AGENTS)).agents) == 1


def test_a_misspelt_guard_is_refused(save):
    with pytest.raises(ConfigurationError, match=r"agents\.yaml, line 6, entry 'writer'.* Did you mean 'guardrail'"):
        project_from_yaml(save(AGENTS + "  gaurdrail: Be polite\n"))


@pytest.mark.parametrize(
    ("agents", "said"),
    [
        ("writer:\n\trole: A\n", "line 2 is not valid YAML * indented with a tab"),
        ("writer:\n\xa0\xa0role: A\n", "line 2 is indented with U+00A0"),
        ("writer:\n  role: {topic} Writer\n", "line 2 is not valid YAML * Put the text in quotes"),
        ("writer:\n  role: Note: this\n", "line 2 is not valid YAML * Put the text in quotes"),
        ("writer:\n  role: {topic}\n", "line 2, entry 'writer': role must be text"),
        ("writer:\nrole: A\n", "line 1, entry 'writer' is empty"),
        ("writer:\n  role: A\n  goal:\xa0B\n", "line 3 is not valid YAML * only looks like a space"),
        ("```yaml\n" + AGENTS + "```\n", "Remove the Markdown fence"),
        ("writer:\n  role: 'A", "is not valid YAML"),
        ("- writer\n", "must hold named entries"),
        ("writer: !!python/name:os.getcwd\n", "line 1 is not valid YAML"),
        (AGENTS.encode("utf-16"), "is not UTF-8 text"),
        ("writer:\n  role: ü\n".encode("cp1252"), "is not UTF-8 text"),
        ("writter:\n  role: A\n", "has no entry 'writer'. Did you mean 'writter'?"),
        (AGENTS + "  max_iter: many\n", "entry 'writer': Agent is not valid. max_iter"),
        (AGENTS + "  llm: fast_lm\n", "line 6, entry 'writer': llm names 'fast_lm'* Did you mean 'fast_llm'?"),
        (AGENTS + "  tools: [search]\n", "tools names 'search', but Desk has no @tool of that name"),
        (AGENTS + "  tools: [unmarked]\n", "Desk.unmarked is not marked @tool"),
    ],
)
def test_a_mistake_in_the_agents_names_the_file_and_the_cause(save, agents, said):
    with pytest.raises(ConfigurationError, match=r"agents\.yaml.*" + re.escape(said).replace(r"\*", ".*")):
        project_in(save(agents))().writer()


@pytest.mark.parametrize(
    ("tasks", "said"),
    [
        (TASKS.replace("writer", "writter"), "line 3, entry 'notes': agent names 'writter'* Did you mean 'writer'?"),
        (TASKS + "  context: [note]\n", "line 7, entry 'article': context names 'note'* Did you mean 'notes'?"),
        (TASKS + "  output_pydantic: Report\n", "output_pydantic names 'Report'* @output_pydantic of that name"),
        (TASKS.replace("agent: writer", "agent: [writer]"), "agent takes one name, not a list"),
        (
            TASKS.replace("notes\n", "notes\n  context: [article]\n") + "  context: [notes]\n",
            "notes -> article -> notes",
        ),
    ],
)
@pytest.mark.parametrize("load", [lambda folder: project_in(folder)(), project_from_yaml], ids=["class", "folder"])
def test_a_wrong_reference_names_the_file_the_entry_and_the_fix(save, tasks, said, load):
    with pytest.raises(ConfigurationError, match=r"tasks\.yaml.*" + re.escape(said).replace(r"\*", ".*")):
        load(save(tasks=tasks)).tasks  # noqa: B018


def test_a_missing_file_is_named_when_an_entry_is_wanted(tmp_path):
    with pytest.raises(KeyError, match=r"agents\.yaml does not exist.* set agents_config on Desk"):
        project_in(tmp_path)().writer()


def test_a_task_must_name_its_agent_when_there_are_several(save):
    with pytest.raises(ConfigurationError, match=r"entry 'notes'.* one of writer, editor"):
        project_from_yaml(save(AGENTS + "editor:\n  role: Editor\n", "notes:\n  description: Notes\n"))


async def test_the_env_file_loads_on_import_and_never_beats_a_real_variable(tmp_path):
    text = '\ufeffFIRST=北 # note\r\n# a comment\r\nexport SECOND="a b"\r\nREAL=file\r\n'
    (tmp_path / ".env").write_bytes(text.encode())
    program = "import os, crewrt.project; print(ascii([os.getenv(name) for name in ('FIRST', 'SECOND', 'REAL')]))"

    assert await python("-c", program, REAL="real") == (0, "['\\u5317', 'a b', 'real']\n", "")
    assert (await python("-c", program, PYTHON_DOTENV_DISABLED="1"))[1] == "[None, None, None]\n"


@pytest.mark.skipif(sys.platform == "win32" or os.geteuid() != 0, reason="Only root can give a file away")
@pytest.mark.parametrize(
    ("mode", "owner", "colour"), [(0o1777, 4321, "blue"), (0o1777, 0, "red"), (0o755, 4321, "red")]
)
async def test_a_strangers_env_file_in_a_folder_for_all_is_passed_over(tmp_path, monkeypatch, mode, owner, colour):
    (tmp_path / "shared/mine").mkdir(parents=True)
    (tmp_path / ".env").write_text("COLOUR=blue", "utf-8")
    (tmp_path / "shared/.env").write_text("COLOUR=red", "utf-8")
    (tmp_path / "shared").chmod(mode)
    os.chown(tmp_path / "shared/.env", owner, -1)
    monkeypatch.chdir("shared/mine")

    assert (await python("-c", "import os, crewrt.project; print(os.environ['COLOUR'])"))[1] == f"{colour}\n"


async def test_the_files_are_found_from_the_class_whatever_the_working_folder(tmp_path):
    (tmp_path / "app/config").mkdir(parents=True)
    (tmp_path / "app/config/agents.yaml").write_text(AGENTS, "utf-8")
    (tmp_path / "app/.env").write_text("COLOUR=red", "utf-8")
    program = """
import os
from crewrt.project import CrewBase
@CrewBase
class Desk: ...
print(*Desk().agents_config, os.environ["COLOUR"])
"""
    (tmp_path / "app/main.py").write_text(program, "utf-8")
    assert await python("app/main.py", LC_ALL="C", PYTHONUTF8="0") == (0, "writer red\n", "")


def test_init_may_open_the_file_itself_or_choose_another(save):
    folder = save()
    (folder / "other.yaml").write_text("writer:\n  role: Poet\n", "utf-8")

    class Custom(project_in(folder)):
        def __init__(self):
            with open(self.tasks_config, encoding="utf-8") as file:
                self.text = file.read()
            self.agents_config = "other.yaml"

    assert (Custom().text, Custom().writer().role) == (TASKS, "Poet")


@pytest.mark.parametrize(
    ("keys", "line"),
    [
        ("description: Reply to ticket #42 without a refund", 2),
        ("description: Antworte → 作家 #42", 2),
        ("description: #42 needs a reply", 2),
        ("description: Reply to\n    ticket #42", 3),
        ("description: Reply to ticket\n    #42 without a refund", 3),
        ("<<: {name: one}\n  guardrail: It names #42", 3),
        ("guardrails:\n    - It is short\n    - It names #42", 4),
    ],
)
def test_prose_that_yaml_would_cut_at_a_hash_is_refused(save, keys, line):
    with pytest.raises(ConfigurationError, match=rf"tasks\.yaml, line {line}: .* from '#42' on.* in quotes"):
        project_from_yaml(save(tasks=f"one:\r\n  {keys}\n"))


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("Reply # to #42", "Reply"),
        ("Reply #", "Reply"),
        ("Reply\n  #expected_output: Text", "Reply"),
        ("Reply\n  agent: writer #for now", "Reply"),
        ("Reply in C# to no.#42", "Reply in C# to no.#42"),
        ('"Reply to #42" #soon', "Reply to #42"),
        (">-\n    Reply to #42", "Reply to #42"),
    ],
)
def test_comments_and_quoted_hashes_are_read_as_meant(save, written, read):
    assert project_from_yaml(save(tasks=f"one:\n  description: {written}\n")).tasks[0].description == read
