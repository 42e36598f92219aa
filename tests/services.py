"""Real PostgreSQL and Temporal servers on loopback. .ci/run installs the programs."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def program(name):
    ours = Path(os.environ.get("CREWRT_SERVICES", ROOT / ".services"), "bin")
    folders = [ours, os.environ["PATH"], *sorted(Path("/usr/lib/postgresql").glob("*/bin"))[::-1]]
    if found := shutil.which(name, path=os.pathsep.join(map(str, folders))):
        return Path(found)
    problem = f"{name} is not installed. `make services` installs it."
    return pytest.fail(problem) if os.environ.get("CREWRT_FULL_TESTS") else pytest.skip(problem)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Postgres:
    def __enter__(self):
        self._bin, self.port, self._numbers = program("initdb").resolve().parent, free_port(), itertools.count()
        self._folder = Path(tempfile.mkdtemp(prefix="crewrt-postgres-"))
        self._user = {"user": "nobody"} if os.geteuid() == 0 else {}  # it refuses to run as root
        if self._user:
            shutil.chown(self._folder, "nobody")
        self._run("initdb", "-D", "data", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories= -c max_connections=200"
        self._run("pg_ctl", "-D", "data", "-l", "log", "-o", options, "-w", "start")

    def stop(self):
        """As in a crash: with no checkpoint, and no goodbye."""
        self._run("pg_ctl", "-D", "data", "-m", "immediate", "-w", "stop")

    def new_database(self):
        name = f"test{next(self._numbers)}"
        self._run("createdb", "-h", "127.0.0.1", "-p", self.port, "-U", "test", name)
        return f"postgresql://test:hunter2@127.0.0.1:{self.port}/{name}"

    def _run(self, name, *arguments):
        command = [str(self._bin / name), *map(str, arguments)]
        done = subprocess.run(command, cwd=self._folder, capture_output=True, check=False, **self._user)
        assert done.returncode == 0, (done.stdout + done.stderr).decode()


class Temporal:
    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="crewrt-temporal-")
        # It picks more ports itself, and crashes if one is taken before it listens there.
        assert any(self._start(free_port()) for _ in range(3)), "Temporal did not start"
        return self

    def _start(self, port):
        self.address = f"127.0.0.1:{port}"
        environment = {**os.environ, "TEMPORAL_VERSION_CHECK_DISABLED": "1", "HOME": self._folder.name}
        options = f"--headless --ip 127.0.0.1 --port {port} --log-level never"
        quiet = "--dynamic-config-value frontend.enableServerVersionCheck=false"
        command = [program("temporal"), "server", "start-dev", *options.split(), *quiet.split()]
        self._process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
        check = [command[0], "workflow", "list", "--address", self.address]
        deadline = time.monotonic() + 60
        while subprocess.run(check, env=environment, capture_output=True, check=False).returncode:
            if self._process.poll() is not None:
                return False
            assert time.monotonic() < deadline, "Temporal did not answer"
            time.sleep(0.2)
        return True

    def __exit__(self, *exc_info):
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()
