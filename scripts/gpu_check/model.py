"""The step `model`: write the model that the later steps time."""

import re
import sys
from pathlib import Path
from typing import Any

from .bundle import SCRIPTS
from .process import Failure
from .step import Step


def run(step: Step) -> None:
    write(step, step.settings.scale.family, step.settings.model)
    description = describe(step)
    step.result.figures |= {key: description[key] for key in ("bytes", "expert_bytes", "experts_total")}
    step.say(f"{step.settings.model}: {description['bytes'] / 2**20:,.0f} MiB")


def write(step: Step, family: str, path: Path) -> None:
    # An old copy would double the need for disk space, and would pass for the new one after a failure.
    path.unlink(missing_ok=True)
    try:
        step.runner.run(sys.executable, SCRIPTS / "make_shaped_model.py", family, path).require_success()
    finally:
        # A writer that is killed cannot remove its unfinished file, which may have gigabytes.
        path.with_name(f"{path.name}.partial").unlink(missing_ok=True)


def describe(step: Step) -> dict[str, Any]:
    """What `preheat inspect` says of the model."""
    description: dict[str, Any] = step.preheat("inspect", "--json", "-m", step.settings.model).json()
    if description["cannot_run"]:
        raise Failure(f"preheat cannot run the model: {description['cannot_run']}")
    return description


def expert_bytes_by_layer(description: dict[str, Any]) -> list[int]:
    layers: dict[int, int] = {}
    for tensor in description["tensors"]:
        if found := re.fullmatch(r"blk\.(\d+)\.ffn_\w+_exps\.weight", tensor["name"]):
            layer = int(found[1])
            layers[layer] = layers.get(layer, 0) + tensor["bytes"]
    return [layers[layer] for layer in sorted(layers)]
