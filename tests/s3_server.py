"""A real S3 server (rclone's) on loopback, which a test can kill and start again. Import the fixture `s3` to use it."""

import functools
import http.client
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

BUCKET = "bucket"
ACCESS_KEY, SECRET_KEY = "AKIATESTACCESSKEY", "test/Secret+Key0123456789"
PROGRAM = shutil.which("rclone", path=os.pathsep.join([f"{sys.prefix}/s3-server/bin", os.environ.get("PATH", "")]))
_START_SECONDS = 60


class S3Server:
    """A server with one bucket, which keeps its objects under `folder` and accepts only its own keys."""

    def __init__(self, folder):
        self.folder, self.process = Path(folder), None
        self.objects = self.folder / "objects" / BUCKET
        """Each object is a plain file in here, which a test may read or change."""
        self.objects.mkdir(parents=True, exist_ok=True)
        # Held without listening, so that the port refuses connections while the server is down, and nothing takes it.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port = self._reservation.getsockname()[1]
        self.endpoint = f"http://127.0.0.1:{self.port}"

    def url(self, name):
        return f"s3://{BUCKET}/{name}"

    @property
    def environment(self):
        """Returns the variables with which a client talks to this server alone, whatever the machine's settings are."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false",
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_SESSION_TOKEN": "",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def start(self):
        """Starts the server unless it is up, and returns once it serves."""
        if self.process is not None:
            return self
        settings = {"HOME": str(self.folder), "RCLONE_AUTH_KEY": f'"{ACCESS_KEY},{SECRET_KEY}"'}
        command = [PROGRAM, "serve", "s3", "--addr", f"127.0.0.1:{self.port}", self.objects.parent]
        command += ["--dir-cache-time", "5ms"]  # it sees a test's changes. At 0, its timers spin and starve requests
        log = self.folder / "server.log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(command, env=settings, stdout=output, stderr=output)
        deadline = time.monotonic() + _START_SECONDS
        while not self._is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"the S3 server did not start:\n{log.read_text()}")
            time.sleep(0.02)
        return self

    def _is_ready(self):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=5)
        try:
            connection.request("GET", "/")
            return connection.getresponse().status < 500
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()

    def kill(self):
        """Kills the server with SIGKILL. `start` brings it back on the same port, with the same objects."""
        process, self.process = self.process, None
        if process is not None:
            process.kill()
            process.wait()

    def close(self):
        self.kill()
        self._reservation.close()


@functools.cache
def _shared_loader(search_path):
    """Returns one loader for all of botocore's sessions, each of which would parse the description of S3 again."""
    from botocore.loaders import create_loader

    return create_loader(search_path)


@pytest.fixture
def s3(tmp_path_factory, monkeypatch):
    """Yields a running server, and sets its `environment` in this process. Ranks spawned earlier must be given it."""
    if PROGRAM is None:
        pytest.skip("needs rclone: put micromamba, mamba or conda on the PATH and run scripts/setup.sh dev")
    monkeypatch.setattr("botocore.session.create_loader", _shared_loader)
    server = S3Server(tmp_path_factory.mktemp("s3"))
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    try:
        yield server.start()
    finally:
        server.close()
