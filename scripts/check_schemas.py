#!/usr/bin/env python3
"""Checks preheat's grammars against the JSON Schema Test Suite and the `jsonschema` package.

    scripts/check_schemas.py path/to/JSON-Schema-Test-Suite [MORE.json ...]

A further file is a JSON list of schemas. For each schema that is accepted as strict, no invalid instance of
the suite may be allowed, and all that a random model writes must be valid. It needs `jsonschema`.
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from fractions import Fraction
from pathlib import Path
from typing import Any

jsonschema = importlib.import_module("jsonschema")

VALIDATORS = {"draft4": jsonschema.Draft4Validator, "draft2020-12": jsonschema.Draft202012Validator}
# These are about the base of a reference and about other dialects, which preheat does not follow.
SKIPPED = {"refRemote", "vocabulary"}
TEST = ["test", "--lib", "write_values_for_outside_schemas", "--", "--ignored"]


def read_cases(suite: Path, more: list[str]) -> list[dict[str, Any]]:
    cases = []
    for draft in VALIDATORS:
        for path in sorted((suite / "tests" / draft).glob("*.json")):
            for group in json.loads(path.read_text()) if path.stem not in SKIPPED else []:
                texts = [json.dumps(test["data"], ensure_ascii=False) for test in group["tests"]]
                valid = [test["valid"] for test in group["tests"]]
                name = f"{draft}/{path.stem}: {group['description']}"
                cases.append({"name": name, "schema": group["schema"], "texts": texts, "valid": valid})
    for file in more:
        for index, schema in enumerate(json.loads(Path(file).read_text())):
            cases.append({"name": f"{file}: {index}", "schema": schema, "texts": [], "valid": []})
    return cases


def is_rounding(error: Any) -> bool:
    """The validator divides floats, and so finds that 9.38 is no multiple of 0.01."""
    if error.validator != "multipleOf":
        return False
    return Fraction(str(error.instance)) % Fraction(str(error.validator_value)) == 0


def judge(case: dict[str, Any], counts: Counter[str]) -> None:
    counts["schemas"] += 1
    if case["refusal"]:
        counts["refused"] += 1
        print(f"refused: {case['name']}: {case['refusal']}")
    if case["strict_refusal"]:
        counts["refused if strict"] += 1
        return
    for text, is_valid, is_allowed in zip(case["texts"], case["valid"], case["allowed"], strict=True):
        counts[f"{'valid' if is_valid else 'invalid'} and {'allowed' if is_allowed else 'not allowed'}"] += 1
        if is_allowed and not is_valid:
            counts["faults"] += 1
            print(f"ALLOWED: {case['name']}: {text}")
    default = VALIDATORS.get(case["name"].split("/")[0], jsonschema.Draft202012Validator)
    validator = jsonschema.validators.validator_for(case["schema"], default)(case["schema"])
    # Python's regexes have no classes of Unicode.
    for text in case["written"] if "\\\\p{" not in json.dumps(case["schema"]) else []:
        counts["written"] += 1
        if not all(map(is_rounding, validator.iter_errors(json.loads(text)))):
            counts["faults"] += 1
            print(f"WRITTEN: {case['name']}: {text[:200]}")


def main() -> None:
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "cases.json"
        path.write_text(json.dumps(read_cases(Path(sys.argv[1]), sys.argv[2:])))
        environment = {**os.environ, "SCHEMA_CASES": str(path)}
        subprocess.run([os.environ.get("CARGO", "cargo"), *TEST], env=environment, check=True)
        for case in json.loads(path.read_text()):
            judge(case, counts)
    print(dict(counts))
    sys.exit(counts["faults"] > 0)


if __name__ == "__main__":
    main()
