"""One run of `preheat bench` or of llama-bench, which have the same flags and the same JSON fields."""

from dataclasses import dataclass
from typing import Any

from .process import Failure, Output

Row = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    prompts: tuple[int, ...]
    decode_tokens: int
    depth: int
    threads: int
    repetitions: int

    def flags(self) -> list[object]:
        sizes = ["-p", ",".join(map(str, self.prompts)), "-n", self.decode_tokens, "-d", self.depth]
        return [*sizes, "-t", self.threads, "-r", self.repetitions, "-o", "json"]

    def rows(self, output: Output) -> dict[str, Row]:
        """Each test's row by its name. With lists in llama-bench's flags, it is the fastest of them."""
        tests = {f"pp{prompt}": (prompt, 0) for prompt in self.prompts}
        tests[f"tg{self.decode_tokens}"] = (0, self.decode_tokens)
        printed = output.json()
        rows = {}
        for test, sizes in tests.items():
            name = f"{test} @ d{self.depth}" if self.depth else test
            wanted = (*sizes, self.depth, self.threads)
            matches = [
                row
                for row in printed
                if (row["n_prompt"], row["n_gen"], row["n_depth"], row["n_threads"]) == wanted
            ]
            if not matches:
                raise Failure(f"{output.program} gave no figure for {name}")
            for row in matches:
                require_speed(row, f"{output.program}'s {name}")
            rows[name] = max(matches, key=lambda row: row["avg_ts"])
        return rows


def require_speed(row: Row, subject: str) -> None:
    # preheat writes NaN as null. `Output.json` has refused every number that is not finite.
    speed = row.get("avg_ts")
    deviation = row.get("stddev_ts")
    if not (isinstance(speed, int | float) and isinstance(deviation, int | float) and speed > 0):
        raise Failure(f"{subject} has no valid figure: {speed} ± {deviation}")
