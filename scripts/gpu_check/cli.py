"""Check and time preheat on a real GPU, on a machine that needs neither Rust nor a network."""

import argparse
import hashlib
import math
import os
import platform
import re
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from . import bundle, correctness, model, sanitizer, timing
from .process import Failure, Runner, Skipped
from .results import Results, StepResult
from .scale import FULL, SMALL
from .step import DEFAULT_CARD, Settings, Step

MAX_DEFAULT_THREADS = 16


class Definition(NamedTuple):
    run: Callable[[Step], None]
    limit_seconds: int
    needs_model: bool = False


# Each step ends within 10 minutes, even where the model must be written first.
STEPS = {
    "correctness": Definition(correctness.run, 540),
    "sanitizer": Definition(sanitizer.run, 300),
    "model": Definition(model.run, 180),
    "vram": Definition(timing.run_in_vram, 300, needs_model=True),
    "hybrid": Definition(timing.run_hybrid, 360, needs_model=True),
    "cpu": Definition(timing.run_on_cpu, 360, needs_model=True),
}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def step_name(text: str) -> str:
    if text not in STEPS:
        raise argparse.ArgumentTypeError(f"{text} is not one of {', '.join(STEPS)}")
    return text


def card_name(text: str) -> str:
    for name in ("CUDA", "ROCm", "Vulkan"):
        if found := re.fullmatch(rf"{name}(\d+)", text, re.IGNORECASE):
            return name + found[1]
    raise argparse.ArgumentTypeError(f"{text} is not a card such as CUDA0, ROCm0 or Vulkan0")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    pack = commands.add_parser("pack", help="build what the machine with the card needs")
    pack.add_argument("folder", type=Path, nargs="?", default=bundle.PACKED, help="default: target/gpu-check")

    run = commands.add_parser("run", help="run steps, and exit with 1 if any fails")
    add = run.add_argument
    add("folder", type=Path, help="where results.json and log.txt go")
    add("steps", type=step_name, nargs="*", metavar="step", help=f"{', '.join(STEPS)} (default: all)")
    add("--device", type=card_name, default=DEFAULT_CARD, metavar="NAME", help=f"default: {DEFAULT_CARD}")
    add("--llama-bench", metavar="PATH", help="a llama-bench for the card's platform, to compare with")
    add("--llama-flags", type=shlex.split, default=[], metavar="FLAGS", help="as in --llama-flags='-fa 0'")
    add("--sanitizer", type=Path, metavar="PATH", help="compute-sanitizer (default: look for it)")
    threads = min(len(os.sched_getaffinity(0)), MAX_DEFAULT_THREADS)
    add("--threads", type=positive, default=threads, metavar="N", help=f"default: {threads}")
    add("--time-limit", type=positive, metavar="SECONDS", help="for all the steps together")
    add("--step-limit", type=positive, metavar="SECONDS", help="in place of each step's own limit")
    work = Path("~/.cache/preheat-gpu-check")
    add("--work", type=Path, default=work, metavar="FOLDER", help=f"keeps the model (default: {work})")
    add("--bundle", type=Path, metavar="PATH", help="an archive from `pack`, or a folder of its contents")
    add("--small", action="store_true", help="use a tiny model and few tests, as for the fake driver")
    arguments = parser.parse_args()
    if arguments.command == "run" and arguments.llama_flags and not arguments.llama_bench:
        run.error("--llama-flags needs --llama-bench")
    return arguments


def describe_setup(settings: Settings) -> dict[str, Any]:
    """What must be equal for the figures of separate commands to belong together."""
    with settings.program.open("rb") as program:
        digest = hashlib.file_digest(program, "sha256").hexdigest()
    cpu = re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "preheat_sha256": digest,
        "card": settings.card,
        "scale": settings.scale.name,
        "family": settings.scale.family,
        "fake_driver": "FAKE_CUDA_CARDS" in os.environ,
        "cpu": cpu[1] if cpu else platform.machine(),
        "kernel": platform.release(),
    }


def run_step(name: str, step: Step, results: Results) -> None:
    print(f"== {name}", flush=True)
    step.runner.write_log(f"== {name}\n")
    result = step.result
    start = time.monotonic()
    # If this process is killed, the file must not go on showing an earlier pass of the step.
    results.save(name, result)
    result.status = "failed"
    try:
        STEPS[name].run(step)
        if not result.reasons:
            result.status = "passed"
    except Skipped as reason:
        if not result.reasons:
            result.status = "skipped"
        result.reasons.append(str(reason))
        step.say(str(reason))
    except (Failure, OSError) as failure:
        step.fail(str(failure))
    except Exception as error:
        # Time on the card may be short, so output in an unforeseen form must not end the other steps.
        step.fail(f"unexpected output or state: {error!r}")
    except KeyboardInterrupt:
        step.fail("interrupted")
        raise
    finally:
        result.seconds = round(time.monotonic() - start, 1)
        results.save(name, result)
    step.say(f"{result.status} after {result.seconds} s")


def run_steps(arguments: argparse.Namespace, scratch: Path) -> None:
    deadline = time.monotonic() + (arguments.time_limit or math.inf)
    settings = Settings(
        scale=SMALL if arguments.small else FULL,
        bundle=bundle.unpack(arguments.bundle, scratch),
        work=arguments.work.expanduser().resolve(),
        scratch=scratch,
        threads=arguments.threads,
        card=arguments.device,
        llama_bench=[arguments.llama_bench, *arguments.llama_flags] if arguments.llama_bench else [],
        sanitizer=arguments.sanitizer,
    )
    for folder in (arguments.folder, settings.work):
        folder.mkdir(parents=True, exist_ok=True)
    results = Results(arguments.folder / "results.json", describe_setup(settings))
    environment = os.environ | {"PREHEAT_CACHE": str(settings.work / "cache")}

    chosen = set(arguments.steps or STEPS)
    if not settings.model.exists() and any(STEPS[name].needs_model for name in chosen):
        chosen.add("model")
    failed = []
    for name in [name for name in STEPS if name in chosen]:
        step_deadline = time.monotonic() + (arguments.step_limit or STEPS[name].limit_seconds)
        runner = Runner(arguments.folder / "log.txt", min(deadline, step_deadline), environment)
        step = Step(settings, runner, StepResult())
        run_step(name, step, results)
        if step.result.status == "failed":
            failed.append(name)
    if failed:
        raise Failure(f"failed: {', '.join(failed)}; see {results.path} and the log beside it")
    print(f"No step failed; see {results.path}")


def main() -> None:
    arguments = parse_arguments()
    # Commands have process groups of their own, so these signals must reach the code that kills them.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        if arguments.command == "pack":
            bundle.pack(arguments.folder)
        else:
            with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
                run_steps(arguments, Path(scratch))
    except (Failure, OSError) as failure:
        sys.exit(f"gpu-check: {failure}")
    except KeyboardInterrupt:
        sys.exit("gpu-check: interrupted")
