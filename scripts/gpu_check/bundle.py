"""The bundle of the program, its tests and their data, for a machine without Rust."""

import json
import shutil
import subprocess
import tarfile
from pathlib import Path

from .process import Failure

SCRIPTS = Path(__file__).resolve().parents[1]
ARCHIVE = "bundle.tar.xz"
PACKED = SCRIPTS.parent / "target/gpu-check"
# Paths inside a bundle. The tests look for the first and the last under PREHEAT_TEST_BUNDLE.
PROGRAM = "preheat"
TESTS = "cli-tests"
MODELS = "tests/data/models"


def build(*cargo_flags: str) -> dict[str, Path]:
    """Build the program and its tests, and return their paths by their names in a bundle."""
    command = ["cargo", "test", *cargo_flags, "--locked", "--test", "cli", "--no-run"]
    command.append("--message-format=json-render-diagnostics")
    built = subprocess.run(command, cwd=SCRIPTS.parent, stdout=subprocess.PIPE, check=False)
    if built.returncode != 0:
        raise Failure("the build failed")
    executables = {}
    for line in built.stdout.splitlines():
        message = json.loads(line)
        if message.get("executable"):
            executables[message["target"]["name"]] = Path(message["executable"])
    return {PROGRAM: executables["preheat"], TESTS: executables["cli"]}


def pack(folder: Path) -> None:
    """Fill `folder` with the archive and with a copy of this script, which then needs no checkout."""
    contents = build("--release") | {MODELS: SCRIPTS.parent / MODELS}
    (folder / "gpu_check").mkdir(parents=True, exist_ok=True)
    with tarfile.open(folder / ARCHIVE, "w:xz", dereference=True) as archive:
        for name, path in contents.items():
            archive.add(path, name)
    sources = [SCRIPTS / name for name in ("gpu-check", "make_shaped_model.py", "random_gguf.py")]
    for source in [*sources, *SCRIPTS.glob("gpu_check/*.py")]:
        shutil.copy(source, folder / source.relative_to(SCRIPTS))
    mebibytes = (folder / ARCHIVE).stat().st_size / 2**20
    print(f"Copy {folder} ({mebibytes:.0f} MiB) to the machine with the card, and run gpu-check in it.")


def unpack(given: Path | None, scratch: Path) -> Path:
    """Return the folder of a bundle, which may be given as an archive or as a folder."""
    source = given or (SCRIPTS if (SCRIPTS / ARCHIVE).exists() else PACKED) / ARCHIVE
    if not source.exists():
        raise Failure(f"{source} is missing; make it with `scripts/gpu-check pack` where there is Rust")
    folder = source.resolve()
    if source.is_file():
        folder = scratch / "bundle"
        try:
            with tarfile.open(source) as archive:
                archive.extractall(folder, filter="data")
        except (tarfile.TarError, EOFError) as error:
            raise Failure(f"{source} is damaged; copy it again") from error
    for name in (PROGRAM, TESTS, MODELS):
        if not (folder / name).exists():
            raise Failure(f"{source} is not a bundle: it has no {name}")
    return folder
