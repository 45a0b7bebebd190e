"""Compare a model's logits on the card with the CPU's."""

import json
import math
import struct
from array import array
from collections.abc import Sequence
from pathlib import Path

from .model import write
from .process import Failure, Output
from .scale import SMALL
from .step import Step, experts_on_card

# One batch for the prefill kernels, and then one token for those of decode. Every model has these ids.
BATCH = 16
TOKENS = [index * 37 % 500 for index in range(BATCH + 1)]


class Comparison:
    def __init__(self, step: Step, model: Path, placement: tuple[str, ...], tolerance: float) -> None:
        """Compute the CPU's logits. `placement` has the flags of the run on the card."""
        self.step = step
        self.tolerance = tolerance
        self.out = step.settings.scratch / "logits.npy"
        tokens = step.settings.scratch / "tokens.json"
        tokens.write_text(json.dumps(TOKENS))
        arguments: list[object] = ["logits", "-m", model, "--tokens", tokens, "--out", self.out]
        arguments += ["-ub", BATCH, "-t", step.settings.threads, "--no-profile"]
        step.preheat(*arguments, "-dev", "none", "--no-warmup")
        self.expected = self.take_logits()
        # Prefill uploads each missing expert that has two tokens, and leaves the others to the CPU.
        self.card_arguments = [*arguments, "-dev", step.settings.card, "--upload-tokens", 2, *placement]

    def run(self) -> None:
        error = self.check(self.step.preheat(*self.card_arguments))
        self.step.result.figures["logits_error"] = error
        self.step.say(f"logits differ from the CPU's by {error:.2%}")

    def check(self, output: Output) -> float:
        """Check a run with `card_arguments`, and return the worst token's error."""
        experts_on_card(output, self.step.settings.card)
        found = self.take_logits()
        if len(found[0]) != len(self.expected[0]):
            raise Failure("the card and the CPU gave different numbers of logits")
        worst = max(
            math.dist(card, cpu) / math.hypot(*cpu) for card, cpu in zip(found, self.expected, strict=True)
        )
        if worst > self.tolerance:
            self.step.fail(f"the card's logits differ from the CPU's by {worst:.1%}")
        return worst

    def take_logits(self) -> list[Sequence[float]]:
        """Read each token's logits, and remove the file, so that no later run can pass on an old one."""
        data = self.out.read_bytes()
        self.out.unlink()
        # A .npy file has 8 bytes of magic and version, the length of its header, the header and the values.
        (header_bytes,) = struct.unpack_from("<H", data, 8)
        values = array("f", data[10 + header_bytes :])
        vocabulary, rest = divmod(len(values), len(TOKENS))
        if vocabulary == 0 or rest != 0:
            raise Failure(f"preheat wrote {len(values)} logits for {len(TOKENS)} tokens")
        starts = range(0, len(values), vocabulary)
        rows: list[Sequence[float]] = [values[start : start + vocabulary] for start in starts]
        # One NaN or infinite value makes the row's length NaN or infinite too.
        if not all(0 < math.hypot(*row) < math.inf for row in rows):
            raise Failure("a token's logits are NaN, infinite or all zero")
        return rows


def tiny_comparison(step: Step) -> Comparison:
    """A comparison on a tiny model with the layers of Qwen3.6, and with some of its experts on the card."""
    path = step.settings.scratch / "tiny.gguf"
    write(step, SMALL.family, path)
    return Comparison(step, path, SMALL.hybrid_flags, SMALL.logits_tolerance)
