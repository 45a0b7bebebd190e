"""Start a server on a free port of loopback and talk to it, for the scripts and checks that need one."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse
from typing import Any

# Far longer than any request takes. It only turns a hang into a failure.
TIMEOUT_SECONDS = 3600


@dataclass
class Server:
    port: int
    pid: int
    prefix: str = ""

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}{self.prefix}"

    def call(self, path: str, body: dict[str, Any] | None = None) -> HTTPResponse:
        connection = HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
        headers = {"content-type": "application/json", "connection": "close"}
        method = "POST" if body else "GET"
        connection.request(method, self.prefix + path, json.dumps(body) if body else None, headers)
        return connection.getresponse()

    def is_ready(self) -> bool:
        try:
            with self.call("/health") as response:
                return response.status == 200
        except ConnectionError:
            return False


@contextmanager
def started(*command: object, port: int = 0) -> Iterator[Server]:
    """Start `preheat serve ...` or `llama-server ...`, yield once /health gives 200, and then stop it.

    It listens on `port`, or else on a free one.
    """
    with socket.create_server(("127.0.0.1", port)) as probe:
        port = probe.getsockname()[1]
    words = [str(word) for word in (*command, "--host", "127.0.0.1", "--port", port)]
    with tempfile.TemporaryFile() as log, subprocess.Popen(words, stdout=log, stderr=log) as process:
        try:
            prefix = words[words.index("--api-prefix") + 1] if "--api-prefix" in words else ""
            server = Server(port, process.pid, prefix)
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while not server.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(
                        f"{' '.join(words)} did not start:\n{log.read()[-2000:].decode(errors='replace')}"
                    )
                time.sleep(0.05)
            yield server
        finally:
            process.terminate()
