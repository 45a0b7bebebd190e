#!/usr/bin/env python3
"""Time decode with and without n-gram speculation, in RAM and with half of the experts.

One task copies a program with a small change. The others are ordinary prompts, on which drafts seldom pay.
The two kinds of run take turns, and decoding is greedy.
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
SPECULATION = ["--spec-type", "ngram-mod"]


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


def compare(command: list[str], prompts: list[str]) -> str:
    plain = Totals()
    drafting = Totals()
    for index, prompt in enumerate(prompts):
        turns = [(plain, []), (drafting, SPECULATION)]
        for totals, flags in reversed(turns) if index % 2 else turns:
            totals.add(call([*command, "-p", prompt, *flags]))
    pairs = [pair for pair in zip(plain.texts, drafting.texts, strict=True) if pair[0] != pair[1]]
    divergences = [str(len(os.path.commonprefix(pair))) for pair in pairs]
    equal = f"{len(prompts) - len(pairs)} of {len(prompts)}"
    if divergences:
        equal += f" (the others up to token {', '.join(divergences)})"
    speeds = f"{plain.speed:.1f} | {drafting.speed:.1f} | {drafting.speed / plain.speed:.3f}"
    return f"{speeds} | {drafting.accepted} of {drafting.drafted}, in {drafting.tokens} | {equal}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preheat", help="the program")
    parser.add_argument("model", help="Granite 3.1 1B-A400M Instruct as Q4_K_M")
    parser.add_argument("--prompts", type=Path, help="ordinary prompts, one a line, in place of the script's")
    parser.add_argument("-n", type=int, default=160, help="the most tokens in an answer to one of them")
    parser.add_argument("--rounds", type=int, default=2, help="of the task that copies")
    arguments = parser.parse_args()

    prompts = arguments.prompts.read_text().splitlines() if arguments.prompts else PROMPTS
    model = ["-m", arguments.model, "--json"]
    half = call([arguments.preheat, "inspect", *model])["expert_bytes"] // 2
    run = [arguments.preheat, "run", *model, "--temp", "0", "-c", "2048", "--no-profile"]
    print("| Experts | Task | Tokens/s | With drafts | Ratio | Accepted | Equal texts |")
    print("|---|---|--:|--:|--:|---|---|")
    for place, flags in [("All in RAM", []), ("Half in RAM", ["--expert-ram", str(half)])]:
        for task, texts, tokens in [
            ("Copy and edit", [EDIT] * arguments.rounds, 400),
            ("Ordinary prompts", prompts, arguments.n),
        ]:
            print(f"| {place} | {task} | {compare([*run, *flags, '-n', str(tokens)], texts)} |", flush=True)


if __name__ == "__main__":
    main()
