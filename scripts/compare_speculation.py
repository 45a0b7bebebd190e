#!/usr/bin/env python3
"""Time decode with and without speculation, in RAM and with half of the experts.

Drafts come from the n-gram lookup, or with --draft from a draft model. One task copies a program with a small
change. The others are ordinary prompts. The kinds of run take turns, and decoding is greedy. The time that a
draft model takes to catch up on the prompt is a part of decode. Of the rounds of one prompt, that with the
median speed counts.
"""

import argparse
import json
import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PROGRAM = """\
def load_orders(path):
    orders = []
    with open(path, encoding="utf-8") as source:
        for number, line in enumerate(source, start=1):
            fields = line.strip().split(",")
            if len(fields) != 4:
                raise ValueError(f"line {number} has {len(fields)} fields")
            customer, product, quantity, price = fields
            orders.append((customer, product, int(quantity), float(price)))
    return orders


def totals_by_customer(orders):
    totals = {}
    for customer, product, quantity, price in orders:
        totals[customer] = totals.get(customer, 0.0) + quantity * price
    return totals


def best_products(orders, count=3):
    sold = {}
    for customer, product, quantity, price in orders:
        sold[product] = sold.get(product, 0) + quantity
    return sorted(sold, key=sold.get, reverse=True)[:count]


def print_report(path):
    orders = load_orders(path)
    for customer, total in sorted(totals_by_customer(orders).items()):
        print(f"{customer:<20}{total:>10.2f}")
    print("Best products:", ", ".join(best_products(orders)))
"""
EDIT = f"```python\n{PROGRAM}```\n\nRename load_orders to read_orders. Answer with the whole program only."
PROMPTS = [
    "Explain how a heat pump works, and when it saves money.",
    "Write a Python class for a priority queue, with tests.",
    "Write a story about a night train that stops in a field.",
    "Describe three tables for a shop in SQL, with some rows as JSON.",
]
LOOKUP = ["--spec-type", "ngram-mod"]
COPIED_TOKENS = 400
# With a draft model there are three kinds of run of a slower model, so there are fewer and shorter answers.
DRAFT_MODEL_TOKENS = 96


@dataclass
class Totals:
    tokens: int = 0
    seconds: float = 0.0
    drafted: int = 0
    accepted: int = 0
    texts: list[list[int]] = field(default_factory=list)

    def add(self, answer: dict[str, Any]) -> None:
        self.tokens += len(answer["tokens"])
        self.seconds += len(answer["tokens"]) / answer["decode_per_second"]
        self.drafted += answer["drafted_tokens"]
        self.accepted += answer["accepted_tokens"]
        self.texts.append(answer["tokens"])

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


def call(command: list[str]) -> Any:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise SystemExit(result.stderr)
    return json.loads(result.stdout)


def describe(plain: Totals, drafting: Totals) -> str:
    pairs = [pair for pair in zip(plain.texts, drafting.texts, strict=True) if pair[0] != pair[1]]
    divergences = [str(len(os.path.commonprefix(pair))) for pair in pairs]
    equal = f"{len(plain.texts) - len(pairs)} of {len(plain.texts)}"
    if divergences:
        equal += f" (the others up to token {', '.join(divergences)})"
    speeds = f"{plain.speed:.1f} | {drafting.speed:.1f} | {drafting.speed / plain.speed:.3f}"
    return f"{speeds} | {drafting.accepted} of {drafting.drafted}, in {drafting.tokens} | {equal}"


def compare(
    command: list[str], prompts: list[str], drafts: dict[str, list[str]], rounds: int
) -> dict[str, str]:
    """Describes each kind of draft against no draft."""
    plain = Totals()
    drafting = {name: Totals() for name in drafts}
    turns = [(plain, []), *((drafting[name], flags) for name, flags in drafts.items())]
    for prompt in prompts:
        answers: list[list[Any]] = [[] for _ in turns]
        for first in range(rounds):
            for turn in [(first + step) % len(turns) for step in range(len(turns))]:
                answers[turn].append(call([*command, "-p", prompt, *turns[turn][1]]))
        for (totals, _), own in zip(turns, answers, strict=True):
            totals.add(sorted(own, key=lambda answer: answer["decode_per_second"])[rounds // 2])
    return {name: describe(plain, totals) for name, totals in drafting.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preheat", help="the program")
    parser.add_argument("model", help="Granite 3.1 1B-A400M Instruct, as Q4_K_M or with --draft as BF16")
    parser.add_argument("--draft", help="a draft model, such as the Q4_K_M")
    parser.add_argument("--prompts", type=Path, help="ordinary prompts, one a line, in place of the script's")
    parser.add_argument("-n", type=int, help="the most tokens in an answer to one of them")
    parser.add_argument("--rounds", type=int, default=3, help="how often each prompt is answered")
    arguments = parser.parse_args()

    prompts = arguments.prompts.read_text().splitlines() if arguments.prompts else None
    if arguments.draft:
        drafts = {
            "Adaptive": ["-md", arguments.draft],
            "Always 3": ["-md", arguments.draft, "--spec-adapt", "off"],
        }
        tasks = [
            ("Copy and edit", [EDIT], DRAFT_MODEL_TOKENS),
            ("Ordinary prompts", prompts or PROMPTS[:2], arguments.n or DRAFT_MODEL_TOKENS),
        ]
    else:
        drafts = {"Lookup": LOOKUP}
        tasks = [
            ("Copy and edit", [EDIT], COPIED_TOKENS),
            ("Ordinary prompts", prompts or PROMPTS, arguments.n or 160),
        ]
    model = ["-m", arguments.model, "--json"]
    half = call([arguments.preheat, "inspect", *model])["expert_bytes"] // 2
    run = [arguments.preheat, "run", *model, "--temp", "0", "-c", "2048", "--no-profile"]
    print("| Experts | Task | Drafts | Tokens/s | With drafts | Ratio | Accepted | Equal texts |")
    print("|---|---|---|--:|--:|--:|---|---|")
    for place, flags in [("All in RAM", []), ("Half in RAM", ["--expert-ram", str(half)])]:
        for task, texts, tokens in tasks:
            for name, row in compare(
                [*run, *flags, "-n", str(tokens)], texts, drafts, arguments.rounds
            ).items():
                print(f"| {place} | {task} | {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
