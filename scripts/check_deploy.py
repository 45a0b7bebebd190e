#!/usr/bin/env python3
"""Validate the files in docs/deploy, and run their command lines and probes on a model.

No container is built and no cluster is asked. It needs systemd-analyze and scripts/requirements.txt.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import yaml

from serving import started

ROOT = Path(__file__).resolve().parents[1]
FILES = ROOT / "docs/deploy"
PYTHON_PROGRAMS = Path(sys.executable).parent


def run(*command: object) -> str:
    finished = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    require(finished.returncode == 0, f"{command[0]} failed:\n{finished.stdout}{finished.stderr}")
    return finished.stdout + finished.stderr


def require(condition: bool, message: str) -> None:
    if not condition:
        sys.exit(f"check_deploy: {message}")


def check_containerfile(version: str) -> None:
    run(PYTHON_PROGRAMS / "hadolint", FILES / "Containerfile")
    text = (FILES / "Containerfile").read_text()
    require(f"ARG VERSION={version}\n" in text, f"the Containerfile does not name version {version}")


def check_kubernetes(version: str, program: Path, model: Path) -> None:
    path = FILES / "kubernetes.yaml"
    run(PYTHON_PROGRAMS / "kubernetes-validate", "--strict", path)
    pod = next(yaml.safe_load_all(path.read_text()))["spec"]["template"]["spec"]
    (warmup,) = pod["initContainers"]
    (serve,) = pod["containers"]
    require(warmup["image"] == serve["image"] == f"preheat:{version}", f"an image is not version {version}")
    require(warmup["resources"] == serve["resources"], "the two containers have different limits")

    local = {"/models/model.gguf": str(model), "0.0.0.0": "127.0.0.1"}
    run(program, *(local.get(word, word) for word in warmup["args"]))
    variables = [f"{variable['name']}=secret" for variable in serve["env"]]
    with started("env", *variables, program, *(local.get(word, word) for word in serve["args"])) as server:
        for probe in ("startupProbe", "readinessProbe"):
            status = server.call(serve[probe]["httpGet"]["path"]).status
            require(status == 200, f"the {probe}, which has no key, gets {status}")
        require(server.call("/v1/models").status == 401, "the secret does not guard the server")


def check_systemd(program: Path, model: Path, scratch: Path) -> None:
    text = (FILES / "preheat.service").read_text()
    local = {"/usr/local/bin/preheat": program, "/srv/models/model.gguf": model, "/var/cache": scratch}
    for installed, path in local.items():
        text = text.replace(installed, str(path))
    unit = scratch / "preheat.service"
    unit.write_text(text)
    # A key that systemd does not know is only a warning.
    complaints = run("systemd-analyze", "verify", unit)
    require(unit.name not in complaints, complaints)

    def values(key: str) -> list[str]:
        return " ".join(re.findall(rf"^{key}=(.*)$", text, re.MULTILINE)).split()

    run("env", *values("Environment"), *values("ExecStartPre"))
    with started("env", *values("Environment"), *values("ExecStart")) as server:
        require(server.call("/v1/models").status == 200, "the unit's server lists no model")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="preheat")
    parser.add_argument("model", type=Path, help="a GGUF file")
    arguments = parser.parse_args()
    program = arguments.program.absolute()
    model = arguments.model.absolute()
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PREHEAT_CACHE"] = scratch
        check_containerfile(version)
        check_kubernetes(version, program, model)
        check_systemd(program, model, Path(scratch))
    print("The Containerfile, the manifests and the unit are valid.")


if __name__ == "__main__":
    main()
