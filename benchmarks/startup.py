"""How long the package takes to import, and the command to answer."""

import subprocess
import sys
import time

from .bench import Bench, table


def run(bench: Bench) -> None:
    scripts = {
        "Python alone": "pass",
        "import hf_pretrain": "import hf_pretrain",
        "hf-pretrain --help": "from hf_pretrain.cli import main; main(['--help'])",
    }

    def seconds(script: str) -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
        return time.perf_counter() - start

    table(
        "Start-up, best of 5",
        ["", "Seconds"],
        ([name, f"{min(map(seconds, [script] * 5)):.3f}"] for name, script in scripts.items()),
    )
