"""Runs one of JaxMARL's baseline scripts as it is, but writes what it would log to wandb to a file of JSON lines.

    python log_jaxmarl.py OUT FRAMES SCRIPT [OVERRIDE ...]

The process ends once it has logged FRAMES env steps, so its schedules stay those of the script's whole length.
"""

import json
import os
import runpy
import sys
from typing import Any
from unittest import mock

import numpy as np


def main(out: str, frames: str, script: str, *overrides: str) -> None:
    def log(metrics: dict[str, Any], **_: Any) -> None:
        row = {name: float(np.mean(x)) for name, x in metrics.items() if not isinstance(x, dict)}
        with open(out, "a") as file:
            print(json.dumps(row), file=file)
        if row["env_step"] >= float(frames):
            os._exit(0)  # An exception does not get through a compiled call.

    sys.argv = [script, *overrides]
    sys.modules["wandb"] = mock.Mock(log=log)
    os.environ.setdefault("WANDB_ENTITY", "")  # Some configs read it.
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
