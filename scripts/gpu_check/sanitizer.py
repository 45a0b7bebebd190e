"""The step `sanitizer`: NVIDIA's compute-sanitizer on the self-test, prefill and decode of a tiny model."""

import os
import re
import shutil
from pathlib import Path

from .logits import tiny_comparison
from .process import Failure, Skipped
from .step import Step

TOOLS = ("memcheck", "synccheck", "racecheck")
# What it prints where it cannot attach to the card, as in some virtual machines.
REFUSAL = re.compile(r"^=+ .*(Device not supported|unsupported driver version)", re.MULTILINE)
SUMMARY = re.compile(r"^=+ (?:ERROR|RACECHECK) SUMMARY: .*?(\d+) errors?\b.*$", re.MULTILINE)


def find() -> Path | None:
    toolkits = [os.environ.get("CUDA_HOME"), "/usr/local/cuda", "/opt/cuda"]
    folders = [*os.get_exec_path(), *(f"{toolkit}/bin" for toolkit in toolkits if toolkit)]
    found = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
    return Path(found) if found else None


def run(step: Step) -> None:
    if step.settings.platform != "CUDA":
        raise Skipped("compute-sanitizer is only for CUDA")
    sanitizer = step.settings.sanitizer or find()
    if sanitizer is None:
        raise Skipped("compute-sanitizer is not installed")
    # This run does not touch the card, so its failure cannot be a fault of the kernels.
    probe = step.runner.run(sanitizer, step.settings.program, "--version")
    if probe.is_timed_out:
        probe.require_success()
    if step.preheat("--version").stdout not in probe.stdout:
        raise Skipped("compute-sanitizer does not work here: it cannot start a program")
    comparison = tiny_comparison(step)
    command = [step.settings.program, *comparison.card_arguments]

    for tool in TOOLS:
        # preheat checks the driver's return codes itself, and expects some calls to be refused.
        flags = ["--tool", tool, "--report-api-errors", "no", "--error-exitcode", 1, "--print-limit", 20]
        output = step.runner.run(sanitizer, *flags, *command)
        text = f"{output.stdout}\n{output.stderr}"
        if refusal := REFUSAL.search(text):
            raise Skipped(f"compute-sanitizer does not work here: {refusal[1]}")
        errors = [int(count) for count in SUMMARY.findall(text)]
        figures: dict[str, float | None] = {"errors": max(errors, default=None)}
        step.result.figures[tool] = figures
        if any(errors):
            step.fail(f"{tool} found {max(errors)} errors; the log has them")
            continue
        step.require_clean(output)
        if not errors:
            raise Failure(f"{tool} printed no summary")
        # A clean summary proves nothing unless the program ran on the card to its end.
        figures["logits_error"] = comparison.check(output)
        step.say(f"{tool}: no errors")
