"""Plain git, and short ways to get rules into a given state."""

import os
import shutil
import subprocess

GIT = shutil.which("git")
LINES = "".join(f"Step {number}.\n" for number in range(1, 10))


def git(folder, *arguments, stdin=None):
    """As a user with no configuration would run it."""
    clean = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    done = subprocess.run(
        [GIT, "-C", folder, "-c", "user.name=Tester", "-c", "user.email=t@example.com", *arguments],
        env={**clean, "GIT_CONFIG_GLOBAL": os.devnull},
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.rstrip("\n")


def write(folder, files):
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content.encode() if isinstance(content, str) else content)


def commit(folder, files):
    write(folder, files)
    git(folder, "add", "--all")
    git(folder, "commit", "-m", "By hand")


def branches(folder):
    return git(folder, "branch", "--format=%(refname:short)").split()


def assert_sound(folder):
    assert git(folder, "fsck", "--strict", "--no-dangling") == ""
    assert list(folder.rglob("*.lock")) == []


async def publish(workflow, *paths):
    return await workflow.merge(await workflow.create_pull_request(paths, "Wanted"))


async def paths(workflow, status):
    return [rule.path for rule in await workflow.get_rules_by_status(status)]
