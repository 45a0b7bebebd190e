#!/usr/bin/env python3
"""Compare the decode speed that `preheat plan` estimates with the one that `preheat bench` measures.

Each model runs as it is, and each one after --paged also with --ram at half and at a quarter of its size.
Every case measures the machine anew, in a cache folder of its own, so no profile or old figure counts.
Of several rounds, the median estimate is compared with the median measurement.
Flags after `--` go to both commands. The exit status is 1 if an estimate is off by more than the tolerance.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

PAGED_DIVISORS = (2, 4)
HEADING = [
    "Model",
    "Flags",
    "Estimate",
    "Its range",
    "Measured",
    "Error",
    "Limit",
    "Assumed hit rate",
    "Measured hit rate",
]


def call(command: list[str], cache: str) -> Any:
    environment = {**os.environ, "PREHEAT_CACHE": cache}
    result = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
    if result.returncode != 0:
        raise SystemExit(result.stderr)
    return json.loads(result.stdout)


def estimate_and_measure(preheat: str, common: list[str], bench_flags: list[str]) -> tuple[Any, Any]:
    with tempfile.TemporaryDirectory() as cache:
        estimate = call([preheat, "plan", "--measure", *common], cache).get("estimate")
        if estimate is None:
            raise SystemExit(f"there is no estimate; `preheat plan {' '.join(common[:2])}` says why")
        [measured] = call([preheat, "bench", "-p", "0", *bench_flags, *common], cache)
    return estimate, measured


def compare(preheat: str, model: Path, flags: list[str], bench_flags: list[str], rounds: int) -> float:
    """Prints a row of the table, and returns the estimate's error as a share of the measured speed."""
    common = ["-m", str(model), "--json", *flags]
    pairs = [estimate_and_measure(preheat, common, bench_flags) for _ in range(rounds)]
    estimate = sorted((pair[0] for pair in pairs), key=lambda each: each["decode_per_second"])[rounds // 2]
    measured = sorted((pair[1] for pair in pairs), key=lambda each: each["avg_ts"])[rounds // 2]
    error: float = estimate["decode_per_second"] / measured["avg_ts"] - 1
    cells = [
        model.stem,
        " ".join(flags),
        f"{estimate['decode_per_second']:.1f}",
        " to ".join(f"{speed:.1f}" for speed in estimate["decode_range"]),
        f"{measured['avg_ts']:.1f}",
        f"{error:+.0%}",
        estimate["decode_limit"],
        " to ".join(f"{rate:.0%}" for rate in estimate["hit_rate_range"]),
        "" if measured["hit_rate"] is None else f"{measured['hit_rate']:.0%}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preheat", help="the program, as a release build")
    parser.add_argument("models", type=Path, nargs="*", help="GGUF files")
    parser.add_argument("--paged", type=Path, nargs="+", default=[], help="GGUF files that are not split")
    parser.add_argument("-n", default="64", help="tokens of decode in each repetition")
    parser.add_argument("-r", default="3", help="repetitions")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--tolerance", type=float, default=0.25)
    own_words = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments = parser.parse_args(sys.argv[1:own_words])
    flags = sys.argv[own_words + 1 :]

    cases = [(model, flags) for model in [*arguments.models, *arguments.paged]]
    for model in arguments.paged:
        sizes = [model.stat().st_size // divisor >> 20 for divisor in PAGED_DIVISORS]
        cases += [(model, [*flags, "--ram", f"{size}M"]) for size in sizes]
    if not cases:
        parser.error("give at least one model")
    print(f"| {' | '.join(HEADING)} |\n|{'---|' * len(HEADING)}")
    bench_flags = ["-n", arguments.n, "-r", arguments.r]
    errors = [compare(arguments.preheat, *case, bench_flags, arguments.rounds) for case in cases]
    if not all(abs(error) <= arguments.tolerance for error in errors):
        raise SystemExit(f"an estimate is off by more than {arguments.tolerance:.0%}")


if __name__ == "__main__":
    main()
