"""Run commands within a time limit, log what they print, and read their JSON strictly."""

import json
import math
import os
import shlex
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# How much of a failed command's output a message quotes. The log has all of it.
QUOTED_LINES = 6


class Failure(Exception):
    """Why a step cannot go on."""


class Skipped(Exception):
    """Why a step cannot run on this machine."""


def finite_float(text: str) -> float:
    value = float(text)
    if not math.isfinite(value):
        raise ValueError(f"{text} is not a finite number")
    return value


@dataclass
class Output:
    program: str
    # As in `subprocess`, a negative status is the signal that ended the process.
    status: int
    is_timed_out: bool
    stdout: str
    stderr: str

    def require_success(self) -> None:
        if self.is_timed_out:
            raise Failure(f"{self.program} ran out of time")
        if self.status != 0:
            ending = f"exited with {self.status}" if self.status > 0 else f"got signal {-self.status}"
            last_lines = (self.stderr.strip() or self.stdout.strip()).splitlines()[-QUOTED_LINES:]
            raise Failure("\n".join([f"{self.program} {ending}", *last_lines]))

    def json(self) -> Any:
        try:
            return json.loads(self.stdout, parse_float=finite_float, parse_constant=finite_float)
        except ValueError as error:
            raise Failure(f"{self.program} printed no valid JSON: {error}") from error


@dataclass
class Runner:
    log: Path
    # On the clock of `time.monotonic`. A command that is still running then is killed.
    deadline: float
    environment: dict[str, str]

    def run(self, *command: object, **variables: str) -> Output:
        words = [str(word) for word in command]
        program = Path(words[0]).name
        seconds = self.deadline - time.monotonic()
        if seconds <= 0:
            raise Failure(f"ran out of time before {program} could start")
        self.write_log(f"$ {shlex.join(words)}\n")
        # With pipes, a child of the command that holds them open would make the wait outlast the limit.
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=self.environment | variables,
                process_group=0,
            )
            is_timed_out = False
            try:
                process.wait(seconds)
            except subprocess.TimeoutExpired:
                is_timed_out = True
            finally:
                kill_group(process)
                texts = []
                for file in (stdout, stderr):
                    file.seek(0)
                    texts.append(file.read().decode(errors="replace"))
                self.write_log(f"{texts[1]}{texts[0]}\n")
        status = -signal.SIGKILL if process.returncode is None else process.returncode
        return Output(program, status, is_timed_out, stdout=texts[0], stderr=texts[1])

    def write_log(self, text: str) -> None:
        with self.log.open("a", encoding="utf-8") as log:
            log.write(text)


def kill_group(process: subprocess.Popen[bytes]) -> None:
    """Kill a command and its children, so that none of them holds the card during the next one."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    # A process that is stuck inside the driver may never end, and the results must still be saved.
    with suppress(subprocess.TimeoutExpired):
        process.wait(10)
