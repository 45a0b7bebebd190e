#!/usr/bin/env python3
"""Checks under Wine that preheat loads GPU libraries from their places, and not the working directory.

Each case puts stub DLLs into a copy of the Wine prefix, runs `preheat --list-devices`, and compares the DLLs
that were loaded. `scripts/test-windows --gpu-libraries` builds the program and runs this with its WINEPREFIX.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
CUDA_DRIVER = "windows/system32/nvcuda.dll"
HIP_DRIVER = "windows/system32/amdhip64_6.dll"
NVRTC = ["nvrtc64_120_0.dll", "nvrtc-builtins64_129.dll"]
HIPRTC = ["hiprtc0602.dll", "hiprtc-builtins0602.dll", "amd_comgr0602.dll"]
# These lie in the working directory in every case.
PLANTED = ["nvcuda.dll", "amdhip64_6.dll", "amdhip64_7.dll", "vulkan-1.dll", "optional.dll", *NVRTC, *HIPRTC]


@dataclass
class Case:
    """Files are relative to drive C. All of `loaded` must be loaded, and nothing else."""

    name: str
    loaded: list[str]
    mentions: list[str]
    ignored: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)


def nvrtc_in(folder: str, **variables: str) -> Case:
    loaded = [CUDA_DRIVER, *(f"{folder}/{name}" for name in NVRTC)]
    return Case(
        f"NVRTC in {folder}", loaded, ["CUDA0:  (0 MiB"], [f"{folder}/nvrtc64_120_0.alt.dll"], variables
    )


def hiprtc_in(folder: str, **variables: str) -> Case:
    loaded = [HIP_DRIVER, *(f"{folder}/{name}" for name in HIPRTC)]
    return Case(f"hiprtc in {folder}", loaded, ["ROCm0:  (0 MiB"], variables=variables)


def cases(home: str) -> list[Case]:
    toolkits = "Program Files/NVIDIA GPU Computing Toolkit/CUDA"
    wheel = "site-packages/nvidia/cuda_nvrtc/bin"
    store = "Packages/PythonSoftwareFoundation.Python.3.12_qbz5n2kfra8p0/LocalCache/local-packages"
    sdk = [f"sdk/bin/{name}" for name in ["amdhip64_7.dll", "hiprtc0701.dll", "amd_comgr_3.dll"]]
    return [
        Case(
            "no driver",
            [],
            ["no nvcuda.dll; install NVIDIA's driver for Windows", "HIP SDK", "brings vulkan-1.dll"],
        ),
        Case(
            "no compiler",
            [CUDA_DRIVER, HIP_DRIVER],
            ["pip install nvidia-cuda-nvrtc-cu12", "nvrtc64_120_0.dll", "HIP_PATH", "hiprtc0602.dll"],
        ),
        Case("the working directory on PATH", [HIP_DRIVER], ["hiprtc0602.dll"], variables={"WINEPATH": "."}),
        nvrtc_in("Büro 12/bin", CUDA_PATH=r"C:\Büro 12"),
        nvrtc_in(f"{toolkits}/v13.0/bin/x64"),
        nvrtc_in("venv/Lib/site-packages/nvidia/cu13/bin/x86_64", VIRTUAL_ENV=r"C:\venv"),
        nvrtc_in("conda/Library/bin", CONDA_PREFIX=r"C:\conda"),
        nvrtc_in(f"{home}/AppData/Roaming/Python/Python313/{wheel}"),
        nvrtc_in(f"{home}/AppData/Local/Programs/Python/Python312/Lib/{wheel}"),
        nvrtc_in(f"{home}/AppData/Local/{store}/Python312/{wheel}"),
        nvrtc_in(f"{home}/.venv/Lib/{wheel}"),
        nvrtc_in(f"{home}/AppData/Roaming/uv/tools/preheat/Lib/{wheel}"),
        nvrtc_in(f"{home}/pipx/venvs/preheat/Lib/{wheel}"),
        nvrtc_in("tools", WINEPATH=r"C:\tools"),
        nvrtc_in("named", PREHEAT_NVRTC="../named"),
        hiprtc_in("Program Files/AMD/ROCm/6.2/bin"),
        hiprtc_in("sdk/bin", HIP_PATH="C:\\sdk\\"),
        Case("the SDK's own runtime", sdk, ["ROCm0:  (0 MiB"], variables={"HIP_PATH": r"C:\sdk"}),
        Case("Vulkan's loader", ["windows/system32/vulkan-1.dll"], ["Vulkan finds no driver"]),
    ]


def build_stub(folder: Path) -> Path:
    """Compiles a DLL that exports every function which the back ends' source names."""
    source = PROJECT / "tests/stub-gpu-library.c"
    drivers = "".join((PROJECT / f"src/backend/gpu/{name}/driver.rs").read_text() for name in ["cuda", "hip"])
    exports = dict.fromkeys([*re.findall(r'"((?:cu|hip)[A-Z]\w+)"', drivers), "hiprtcVersion"], "succeed")
    exports |= dict.fromkeys(
        ["cuDeviceGetCount", "hipGetDeviceCount", "nvrtcGetNumSupportedArchs"], "one_card"
    )
    exports |= {
        name: name for name in re.findall(r"^\S+ ((?:cu|nvrtc|vk)[A-Z]\w+)\(", source.read_text(), re.M)
    }
    definitions = folder / "stub.def"
    definitions.write_text("EXPORTS\n" + "".join(f"{name}={target}\n" for name, target in exports.items()))
    stub = folder / "stub.dll"
    subprocess.run(["x86_64-w64-mingw32-gcc", "-shared", "-o", stub, source, definitions], check=True)
    return stub


def problems_of(case: Case, program: Path, drive: Path, stub: Path) -> list[str]:
    files = [
        drive / name for name in [*case.loaded, *case.ignored, *(f"download/{name}" for name in PLANTED)]
    ]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(stub, file)
    log = drive / "download/loaded.txt"
    log.write_text("")
    finished = subprocess.run(
        ["wine", program, "--list-devices"],
        cwd=log.parent,
        env=os.environ | case.variables,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    for file in files:
        file.unlink()
    output = finished.stdout + finished.stderr
    problems = [f"no {part!r} in:\n{output}" for part in case.mentions if part not in output]
    loaded = {
        line.lower().replace("\\", "/").removeprefix("c:/") for line in log.read_text("utf-8").splitlines()
    }
    if loaded != {name.lower() for name in case.loaded}:
        problems.append(f"it loaded {sorted(loaded)}")
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="preheat.exe")
    program = parser.parse_args().program.resolve()
    original = Path(os.environ["WINEPREFIX"])
    for name in ["PREHEAT_NVRTC", "PREHEAT_HIPRTC", "CUDA_HOME", "CUDA_PATH", "ROCM_PATH", "HIP_PATH"]:
        os.environ.pop(name, None)
    failures = 0
    with tempfile.TemporaryDirectory(dir=original.parent) as scratch:
        # Links stand in for copies, so an existing file may be removed, but not written to.
        prefix = shutil.copytree(original, Path(scratch, "wine"), symlinks=True, copy_function=os.link)
        for registry in prefix.glob("*.reg"):
            registry.unlink()
            shutil.copy(original / registry.name, registry)
        drive = prefix / "drive_c"
        (drive / "windows/system32/vulkan-1.dll").unlink(missing_ok=True)
        os.environ["WINEPREFIX"] = str(prefix)
        os.environ["WINEDLLOVERRIDES"] = os.environ.get("WINEDLLOVERRIDES", "") + ";vulkan-1=n"
        home = next(path for path in (drive / "users").iterdir() if path.name != "Public")
        stub = build_stub(Path(scratch))
        for case in cases(f"users/{home.name}"):
            problems = problems_of(case, program, drive, stub)
            print(f"{'FAILED' if problems else 'ok':<8}{case.name}", *problems, sep="\n", flush=True)
            failures += bool(problems)
        subprocess.run(["wineserver", "--wait"], check=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
