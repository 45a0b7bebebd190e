"""What every step is given, and how it runs preheat and reports."""

import re
from dataclasses import dataclass
from pathlib import Path

from .bundle import PROGRAM
from .process import Failure, Output, Runner
from .results import StepResult
from .scale import Scale

DEFAULT_CARD = "CUDA0"


@dataclass(frozen=True)
class Settings:
    scale: Scale
    bundle: Path
    # It outlives the command, and holds the large model and the compiled kernels.
    work: Path
    # It is removed when the command ends.
    scratch: Path
    threads: int
    # The one card that is timed, by its name for -dev.
    card: str
    # The program and any further flags. It is empty if there is nothing to compare with.
    llama_bench: list[str]
    sanitizer: Path | None

    @property
    def program(self) -> Path:
        return self.bundle / PROGRAM

    @property
    def platform(self) -> str:
        return self.card.rstrip("0123456789")

    @property
    def model(self) -> Path:
        return self.work / f"{self.scale.family}.gguf"


@dataclass
class Step:
    settings: Settings
    runner: Runner
    result: StepResult

    def say(self, text: str) -> None:
        print(f"  {text}".replace("\n", "\n    "), flush=True)

    def fail(self, reason: str) -> None:
        """Make the step fail at its end. Raising `Failure` instead would lose the figures still to come."""
        if reason not in self.result.reasons:
            self.result.reasons.append(reason)
            self.say(f"FAILED: {reason}")

    def preheat(self, *arguments: object) -> Output:
        output = self.runner.run(self.settings.program, *arguments)
        self.require_clean(output)
        return output

    def require_clean(self, output: Output) -> None:
        """preheat works around a card that it cannot use, or wrong tensor cores, with only a warning."""
        for line in output.stderr.splitlines():
            if line.startswith("warning:"):
                self.fail(f"preheat gave a {line}")
        output.require_success()


def experts_on_card(output: Output, card: str) -> int:
    """How many experts a run of preheat held in VRAM, by the line that it prints once it has loaded."""
    found = re.search(rf"{card} holds .*?, with (\d+) experts", output.stderr)
    if not found or int(found[1]) == 0:
        raise Failure(f"preheat put no experts on {card}, so it ran on the CPU")
    return int(found[1])
