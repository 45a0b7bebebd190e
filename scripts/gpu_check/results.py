"""The file results.json, whose format docs/gpu-check.md describes."""

import json
import os
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from .process import Failure

FORMAT = {"format": "preheat-gpu-check", "version": 1}


@dataclass
class StepResult:
    status: Literal["running", "passed", "skipped", "failed"] = "running"
    started: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    seconds: float = 0.0
    # Why the step failed or was skipped.
    reasons: list[str] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)


class Results:
    """Steps that run in separate commands add to one file, as long as they have the same setup."""

    def __init__(self, path: Path, setup: dict[str, Any]) -> None:
        self.path = path
        self.heading = FORMAT | {"setup": setup}
        self.steps = self.read_earlier_steps() if path.exists() else {}

    def read_earlier_steps(self) -> dict[str, Any]:
        try:
            stored = dict(json.loads(self.path.read_bytes()))
            steps = dict(stored.pop("steps"))
        except (KeyError, TypeError, ValueError) as error:
            raise Failure(f"{self.path} is not a file of results; choose another folder") from error
        if stored != self.heading:
            raise Failure(f"{self.path} is of another build, machine or scale; choose another folder")
        return steps

    def save(self, name: str, result: StepResult) -> None:
        self.steps[name] = asdict(result)
        partial = self.path.with_suffix(".partial")
        with partial.open("w", encoding="utf-8") as file:
            json.dump(self.heading | {"steps": self.steps}, file, indent=1, allow_nan=False)
            file.write("\n")
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.path)
