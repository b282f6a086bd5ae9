"""The `cerebro` command, in a process of its own."""

import shutil
import subprocess
import sys
from pathlib import Path

COMMAND = [sys.executable, "-m", "cerebro"]


def cerebro(*arguments, cwd):
    return subprocess.run([*COMMAND, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)


def example_job(folder, **changes):
    """A copy of the example, cut to two short trials, with each key's line replaced."""
    example = Path(__file__).parents[2] / "examples" / "job"
    shutil.copytree(
        example, folder, ignore=shutil.ignore_patterns("experiments"), dirs_exist_ok=True
    )
    subprocess.run([sys.executable, folder / "make_data.py"], check=True)
    changes = {"method": '"random"', "models": 2, "epochs": 3, "lr": 0.05, **changes}
    lines = (folder / "job.toml").read_text().splitlines()
    keys = [line.partition(" = ")[0] for line in lines]
    lines = [
        f"{k} = {changes[k]}" if k in changes else line for k, line in zip(keys, lines, strict=True)
    ]
    (folder / "job.toml").write_text("\n".join(lines) + "\n")
    return folder / "job.toml"
