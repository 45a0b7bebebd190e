"""The step `correctness`: the cards' self-test, and their logits against llama.cpp's recorded ones."""

import re

from .bundle import TESTS
from .logits import tiny_comparison
from .process import Failure
from .step import DEFAULT_CARD, Step

TEST_THREADS = 4


def run(step: Step) -> None:
    # They are independent, and each helps to explain a failure of another.
    for check in (run_doctor, compare_with_cpu, run_tests):
        try:
            check(step)
        except Failure as failure:
            step.fail(str(failure))


def card_variables(step: Step) -> dict[str, str]:
    """Unless another card is chosen, doctor and the tests use all that preheat would."""
    card = step.settings.card
    return {} if card == DEFAULT_CARD else {"LLAMA_ARG_DEVICE": card}


def run_doctor(step: Step) -> None:
    measures_kernels = step.settings.scale.measures_kernels
    flags = ["--kernels"] if measures_kernels else []
    output = step.runner.run(step.settings.program, "doctor", "--json", *flags, **card_variables(step))
    if not output.stdout:
        output.require_success()
    checks = output.json()["checks"]
    step.result.figures["doctor"] = checks

    for check in checks:
        line = f"{check['name']}: {check['finding']}"
        step.say(line)
        # A slow link or a busy card is only a warning. In a self-test, a warning means wrong tensor cores.
        is_self_test = check["name"].endswith(" self-test")
        is_wrong = check["verdict"] == "failed" or (is_self_test and check["verdict"] != "ok")
        if is_wrong or re.search(r"\b(NaN|inf)\b", check["finding"]):
            step.fail(line)
    step.require_clean(output)

    names = {check["name"] for check in checks}
    # A card that cannot be opened is listed with a warning, and has no self-test.
    cards = {step.settings.card} | {
        name for name in names if re.fullmatch(rf"{step.settings.platform}\d+", name)
    }
    for card in sorted(cards):
        for subject in ["self-test", "link", *(["kernel"] if measures_kernels else [])]:
            if f"{card} {subject}" not in names:
                raise Failure(f"doctor reported no {subject} for {card}")


def compare_with_cpu(step: Step) -> None:
    tiny_comparison(step).run()


def run_tests(step: Step) -> None:
    bundle = step.settings.bundle
    flags = [step.settings.scale.tests, "--test-threads", TEST_THREADS, "--color", "never"]
    variables = {"PREHEAT_TEST_BUNDLE": str(bundle), "PREHEAT_TEST_THOROUGH": "1"}
    output = step.runner.run(bundle / TESTS, *flags, **variables, **card_variables(step))

    # The harness counts a skipped test as passed, and succeeds if the filter matches nothing.
    outcomes = dict(re.findall(r"^test (\S+) \.\.\. (ok|FAILED)$", output.stdout, re.MULTILINE))
    skipped = dict(re.findall(r"^skipped (\S+): (.*)$", output.stderr, re.MULTILINE))
    passed = sorted(name for name, outcome in outcomes.items() if outcome == "ok" and name not in skipped)
    failed = sorted(name for name, outcome in outcomes.items() if outcome == "FAILED")
    step.result.figures["tests"] = {"passed": passed, "failed": failed, "skipped": skipped}
    step.say(f"tests: {len(passed)} passed, {len(failed)} failed, {len(skipped)} skipped")

    if failed:
        raise Failure(f"tests failed: {', '.join(failed)}")
    output.require_success()
    if not any("recorded_models" in name for name in passed):
        raise Failure("no test compared logits with the recorded ones")
