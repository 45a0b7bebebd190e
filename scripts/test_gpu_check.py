#!/usr/bin/env python3
"""Test that scripts/gpu-check passes on the fake driver, and that each of its steps fails on a fault.

It builds preheat and its tests with cargo, and takes unittest's arguments. Shell scripts stand in for
compute-sanitizer and for a CUDA build of llama-bench, which both need a real card.
"""

import json
import os
import shlex
import signal
import subprocess
import tempfile
import time
import unittest
from pathlib import Path
from typing import Any

from gpu_check import bundle
from gpu_check.cli import STEPS
from gpu_check.timing import layers_for_cpu

GPU_STEPS = ["correctness", "sanitizer", "vram", "hybrid"]
RECORDED_MODELS = ["granitemoe", "qwen3moe-mixed"]

# It runs the command that follows its own flags, and then prints the tool's summary.
SANITIZER = """
summary='ERROR SUMMARY: 0 errors'
while [[ $1 == --* ]]; do
    if [[ $2 == racecheck ]]; then summary='RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)'; fi
    shift 2
done
"$@"
status=$?
echo "========= $summary"
exit $status
"""


def llama_rows(**changes: object) -> str:
    """What llama-bench prints for the small scale's tests on two threads."""
    row = {"backends": "CUDA", "gpu_info": "a card", "n_threads": 2, "avg_ts": 10.0, "stddev_ts": 0.0}
    tests = [{"n_prompt": 5, "n_gen": 0}, {"n_prompt": 0, "n_gen": 2}]
    rows = [row | test | {"n_depth": depth} | changes for depth in (0, 8) for test in tests]
    return f"echo {shlex.quote(json.dumps(rows))}"


class GpuCheckTest(unittest.TestCase):
    built: dict[str, Path]
    work: Path

    @classmethod
    def setUpClass(cls) -> None:
        cls.built = bundle.build()
        cls.work = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))

    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.results = self.folder / "out/results.json"
        self.bundle = self.folder / "bundle"
        (self.bundle / bundle.MODELS).mkdir(parents=True)
        for name, path in self.built.items():
            (self.bundle / name).symlink_to(path)
        for name in RECORDED_MODELS:
            (self.bundle / bundle.MODELS / name).symlink_to(bundle.SCRIPTS.parent / bundle.MODELS / name)
        self.script("compute-sanitizer", SANITIZER)
        self.script("llama-bench", llama_rows())

    def script(self, name: str, text: str) -> None:
        """Write a shell script in which $preheat is the real program."""
        path = self.folder / name
        path.unlink(missing_ok=True)
        path.write_text(f"#!/usr/bin/env bash\npreheat={shlex.quote(str(self.built['preheat']))}\n{text}\n")
        path.chmod(0o755)

    def replace_subcommand(self, subcommand: str, text: str) -> None:
        self.script("bundle/preheat", f'[[ $1 == {subcommand} ]] || exec "$preheat" "$@"\n{text}')

    def command(self, *arguments: str) -> list[str]:
        flags: list[object] = ["--small", "--threads", 2, "--bundle", self.bundle, "--work", self.work]
        flags += ["--llama-bench", self.folder / "llama-bench"]
        flags += ["--sanitizer", self.folder / "compute-sanitizer"]
        program = [bundle.SCRIPTS / "fake-gpus", "256M", bundle.SCRIPTS / "gpu-check", "run"]
        return [str(word) for word in (*program, self.results.parent, *arguments, *flags)]

    def run_check(self, status: int, *arguments: str, **variables: str) -> dict[str, Any]:
        """Run gpu-check, check its exit status, and return the steps in its results."""
        done = subprocess.run(
            self.command(*arguments), env=os.environ | variables, capture_output=True, text=True, check=False
        )
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        self.assertNotIn("Traceback", done.stderr)
        return self.steps()

    def steps(self) -> dict[str, Any]:
        return dict(json.loads(self.results.read_text())["steps"])

    def assert_fails(self, step: str, reason: str, *flags: str, **variables: str) -> dict[str, Any]:
        # An earlier failure of the step must not pass for this one.
        self.results.unlink(missing_ok=True)
        result = self.run_check(1, step, *flags, **variables)[step]
        self.assertEqual(result["status"], "failed")
        self.assertRegex("\n".join(result["reasons"]), reason)
        return dict(result["figures"])

    def assert_each_fails(self, steps: list[str], reason: str, **variables: str) -> None:
        for step in steps:
            with self.subTest(step=step, **variables):
                self.assert_fails(step, reason, **variables)

    def test_every_step_passes_without_a_fault(self) -> None:
        steps = self.run_check(0)
        self.assertEqual(
            {name: step["status"] for name, step in steps.items()}, dict.fromkeys(STEPS, "passed")
        )
        self.assertEqual(list(steps["sanitizer"]["figures"]), ["memcheck", "synccheck", "racecheck"])
        for name in ("vram", "hybrid"):
            figures = steps[name]["figures"]
            self.assertEqual(list(figures["ratios"]), ["pp5", "tg2", "pp5 @ d8", "tg2 @ d8"])
            self.assertEqual(
                figures["ratios"], {row["test"]: row["avg_ts"] / 10 for row in figures["preheat"]}
            )
        self.assertEqual([row["n_threads"] for row in steps["cpu"]["figures"]["preheat"]], [2, 2, 1, 1])
        log = self.results.with_name("log.txt").read_text()
        self.assertRegex(log, r"(?s)== vram.*--n-cpu-moe 0 .*== hybrid.*--n-cpu-moe 3 ")

    def test_an_amd_card_passes_and_skips_the_sanitizer(self) -> None:
        self.script("llama-bench", llama_rows(backends="ROCm"))
        steps = self.run_check(0, "sanitizer", "hybrid", "--device", "rocm0", FAKE_CUDA_CAPABILITY="gfx906")
        self.assertEqual([steps[name]["status"] for name in ("sanitizer", "hybrid")], ["skipped", "passed"])

    def test_faults_that_change_results_fail_every_gpu_step(self) -> None:
        wrong = "tests failed|self-test|NaN|logits differ"
        self.assert_each_fails(GPU_STEPS, "tensor cores", FAKE_CUDA_PLANT="wrong-mma")
        self.assert_each_fails(GPU_STEPS, wrong, FAKE_CUDA_PLANT="missing-barrier")

    def test_ignored_waits_fail_every_step_that_has_waits(self) -> None:
        # With the whole model on one card, no stream waits for another, so these faults change nothing.
        steps = [step for step in GPU_STEPS if step != "vram"]
        for fault in ("missing-wait", "early-reuse"):
            self.assert_each_fails(steps, "NaN|logits differ", FAKE_CUDA_PLANT=fault)

    def test_driver_errors_fail_every_gpu_step(self) -> None:
        for failure in ("cuLaunchKernel:100", "cuMemcpyDtoHAsync:1", "cuMemAlloc:1"):
            self.assert_each_fails(GPU_STEPS, "CUDA_ERROR", FAKE_CUDA_FAIL=failure)

    def test_a_fallback_to_the_cpu_fails_every_gpu_step(self) -> None:
        for failure in ("cuInit:1", "cuModuleLoadData:1"):
            self.assert_each_fails(GPU_STEPS, "CUDA_ERROR|no card", FAKE_CUDA_FAIL=failure)

    def test_a_fault_only_in_the_timed_run_fails(self) -> None:
        for text, reason in [
            ('FAKE_CUDA_FAIL=cuLaunchKernel:100 exec "$preheat" "$@"', "CUDA_ERROR"),
            ('exec "$preheat" "$@" -dev none', "ran on the CPU"),
            ('exec "$preheat" "$@" --expert-vram 2M', "the plan has 32"),
        ]:
            with self.subTest(text):
                self.replace_subcommand("bench", text)
                self.assert_fails("vram", reason)

    def test_tests_that_compare_nothing_fail(self) -> None:
        skip = 'echo "test recorded_models ... ok"; echo "skipped recorded_models: it needs a card" >&2'
        self.replace_subcommand("doctor", "exit 1")
        for text in ("echo 'test result: ok. 0 passed'", skip):
            self.script("bundle/cli-tests", text)
            self.assert_fails("correctness", "no test compared")

    def test_what_the_sanitizer_finds_fails(self) -> None:
        for old, new, reason in [
            ("SUMMARY: 0 errors", "SUMMARY: 10 errors", "memcheck found 10"),
            ("0 hazards displayed (0 errors", "1 hazard displayed (1 error", "racecheck found 1"),
            ('echo "========= $summary"', "", "no summary"),
            ('"$@"', '[[ $2 == logits ]] || "$@"', "no experts"),
        ]:
            with self.subTest(reason):
                self.script("compute-sanitizer", SANITIZER.replace(old, new))
                self.assert_fails("sanitizer", reason)

    def test_a_sanitizer_that_does_not_work_is_a_skip(self) -> None:
        refusal = "echo '========= Error: Device not supported.'; echo '========= ERROR SUMMARY: 2 errors'"
        for text in (f'[[ $1 == --* ]] || exec "$@"; {refusal}; exit 1', "exit 255"):
            self.script("compute-sanitizer", text)
            self.assertEqual(self.run_check(0, "sanitizer")["sanitizer"]["status"], "skipped")

    def test_a_bad_baseline_fails_but_keeps_our_figures(self) -> None:
        for text, reason in [
            ("exit 3", "exited with 3"),
            (llama_rows(backends="CPU", gpu_info=""), "ran on the CPU"),
            (llama_rows(avg_ts=float("nan")), "no valid JSON"),
            (llama_rows(n_depth=0), "no figure for pp5 @ d8"),
        ]:
            with self.subTest(reason):
                self.script("llama-bench", text)
                self.assertEqual(len(self.assert_fails("vram", reason)["preheat"]), 4)

    def test_a_missing_figure_fails(self) -> None:
        for value in ("null", "0.0"):
            self.replace_subcommand("bench", f'"$preheat" "$@" | sed -E \'s/("avg_ts": ).*/\\1{value},/\'')
            self.assert_each_fails(["hybrid", "cpu"], "no valid figure")
        self.replace_subcommand("bench", "echo []")
        self.assert_fails("cpu", "no figure for pp8")

    def test_a_model_that_cannot_be_written_fails(self) -> None:
        self.work = self.folder / "work"
        # A limit on the size of files stands for a full disk.
        command = ["bash", "-c", 'ulimit -f 1024; exec "$@"', "bash", *self.command("cpu")]
        self.assertEqual(subprocess.run(command, capture_output=True, check=False).returncode, 1)
        self.assertIn("cannot write", self.steps()["model"]["reasons"][0])
        self.assertEqual(self.steps()["cpu"]["status"], "failed")
        self.assertEqual(list(self.work.glob("*.gguf*")), [])

    def test_a_damaged_model_fails(self) -> None:
        self.work = self.folder / "work"
        self.run_check(0, "model")
        os.truncate(self.work / "qwen3.6-tiny.gguf", 1 << 20)
        self.assert_fails("cpu", "preheat exited with 1")

    def test_a_hang_is_cut_short_and_later_steps_run(self) -> None:
        self.script("compute-sanitizer", "sleep 600")
        steps = self.run_check(1, "sanitizer", "model", "--step-limit", "5")
        self.assertEqual(steps["sanitizer"]["reasons"], ["compute-sanitizer ran out of time"])
        self.assertEqual(steps["model"]["status"], "passed")
        steps = self.run_check(1, "sanitizer", "model", "--time-limit", "1")
        self.assertIn("ran out of time", steps["model"]["reasons"][0])

    def test_an_interrupted_step_is_recorded_and_leaves_no_process(self) -> None:
        self.run_check(0, "model")
        pid_file = self.folder / "pid"
        self.script(
            "compute-sanitizer", f"echo $$ >{pid_file}.new; mv {pid_file}.new {pid_file}; exec sleep 600"
        )
        with subprocess.Popen(
            self.command("sanitizer"), stdout=subprocess.PIPE, stderr=subprocess.PIPE
        ) as check:
            while not pid_file.exists() and check.poll() is None:
                time.sleep(0.05)
            status_meanwhile = self.steps()["sanitizer"]["status"]
            check.send_signal(signal.SIGTERM)
            self.assertEqual(check.wait(), 1)
        self.assertEqual(status_meanwhile, "running")
        self.assertEqual(self.steps()["sanitizer"]["reasons"], ["interrupted"])
        self.assertEqual(self.steps()["model"]["status"], "passed")
        self.assertRaises(ProcessLookupError, os.kill, int(pid_file.read_text()), 0)

    def test_results_of_another_build_are_left_alone(self) -> None:
        before = self.run_check(0, "model")
        self.replace_subcommand("bench", "exit 1")
        self.assertEqual(self.run_check(1, "cpu"), before)

    def test_a_packed_folder_runs_by_itself(self) -> None:
        # Compressing the debug binaries would take minutes, so this cargo reports a small wrapper for both.
        self.script("wrapper", 'exec "$preheat" "$@"')
        wrapper = str(self.folder / "wrapper")
        messages = [{"target": {"name": name}, "executable": wrapper} for name in ("preheat", "cli")]
        self.script("cargo", "\n".join(f"echo {shlex.quote(json.dumps(each))}" for each in messages))
        environment = os.environ | {"PATH": f"{self.folder}{os.pathsep}{os.environ['PATH']}"}
        packed = self.folder / "packed"
        pack: list[str | Path] = [bundle.SCRIPTS / "gpu-check", "pack", packed]
        subprocess.run(pack, env=environment, capture_output=True, check=True)
        run: list[str | Path] = [packed / "gpu-check", "run", "out", "cpu", "--small", "--work", "work"]
        subprocess.run([*run, "--threads", "1"], cwd=self.folder, capture_output=True, check=True)
        self.assertEqual([step["status"] for step in self.steps().values()], ["passed", "passed"])

    def test_llama_gets_no_less_vram_than_preheat(self) -> None:
        layers = [30, 20, 20, 10]
        self.assertEqual(
            [layers_for_cpu(layers, vram) for vram in (0, 10, 11, 30, 80, 81)], [4, 3, 2, 2, 0, 0]
        )


if __name__ == "__main__":
    unittest.main()
