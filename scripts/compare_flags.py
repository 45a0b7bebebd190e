#!/usr/bin/env python3
"""Check the table in docs/flags.md against the flags in llama.cpp's common/arg.cpp.

Usage: compare_flags.py PATH/TO/llama.cpp

Each spelling of llama-server, llama-cli and llama-completion must be in the table, with the same
number of values and the same variable. A test keeps that table equal to the one that parses flags.
"""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = {"SERVER": "llama-server", "CLI": "llama-cli", "COMPLETION": "llama-completion"}


@dataclass(frozen=True)
class Form:
    """The positive or the negative form of an option."""

    names: frozenset[str]
    values: int
    variables: frozenset[str]


def forms_of(option: str) -> Iterator[Form]:
    """The forms that one call of add_opt declares."""
    lists = re.search(r'\{\s*("-[^}]*)\},(?:\s*\{\s*("-[^}]*)\},)?', option)
    handler = re.search(r"\[&?\]\(common_params ?&([^)]*)\)", option)
    if not lists or not handler:
        sys.exit(f"cannot read this option:\n{option}")
    positive, negative = (frozenset(re.findall(r'"(.*?)"', names or "")) for names in lists.groups())
    variables = re.findall(r'set_env\("(.*?)"\)', option)[:1]
    # After the parameters, a handler takes one argument for each value, or a bool for the form.
    yield Form(positive, 0 if negative else handler[1].count(","), frozenset(variables))
    if negative:
        yield Form(negative, 0, frozenset(name.replace("LLAMA_ARG_", "LLAMA_ARG_NO_") for name in variables))


def llama_options(folder: Path, program: str) -> Iterator[list[Form]]:
    source = (folder / "common/arg.cpp").read_text()
    for option in source.split("add_opt(common_arg(")[1:]:
        examples = re.search(r"set_examples\((.*?)\)", option, re.S)
        excludes = re.search(r"set_excludes\((.*?)\)", option, re.S)
        users = examples[1].replace("mmproj_examples", "_SERVER _CLI") if examples else "_COMMON"
        if re.search(rf"_(COMMON|{program})\b", users) and not (excludes and f"_{program}" in excludes[1]):
            yield list(forms_of(option))


def documented_forms() -> list[Form]:
    tables = (ROOT / "docs/flags.md").read_text().split("## All flags")[1]
    forms = []
    for usage, variables in re.findall(r"^\| `(-.*?)` \|(.*?)\|", tables, re.M):
        names = frozenset(word for word in usage.split() if word.startswith("-"))
        forms.append(Form(names, len(usage.split()) - len(names), frozenset(re.findall(r"\w+", variables))))
    return forms


def fault(form: Form, documented: list[Form]) -> str | None:
    row = next((row for row in documented if form.names <= row.names), None)
    if row is None:
        return "no row has all of these spellings"
    if row.values != form.values:
        return f"it takes {form.values} values, and not {row.values}"
    if not form.variables <= row.variables:
        return f"its row lacks {', '.join(form.variables)}"
    return None


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    documented = documented_forms()
    faults = set()
    for program, title in PROGRAMS.items():
        options = {tuple(forms) for forms in llama_options(Path(sys.argv[1]), program)}
        forms = [form for option in options for form in option]
        if not forms:
            faults.add(f"{title}: no option was found")
        spellings = sum(len(form.names) for form in forms)
        variables = sum(len(form.variables) for form in forms)
        print(f"{title}: {len(options)} options, {spellings} spellings, {variables} variables")
        for form in forms:
            if why := fault(form, documented):
                faults.add(f"{' '.join(sorted(form.names))}: {why}")
    if faults:
        sys.exit("\n".join(sorted(faults)))
    print("all are in the table")


if __name__ == "__main__":
    main()
