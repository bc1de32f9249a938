"""Run every benchmark that the hardware supports, each in a separate process.

python scripts/benchmarks/run_all.py [NAME...]
"""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

CPU_BENCHMARKS = [
    "machine",
    "simulate",
    "dynamics",
    "commands",
    "edges_folder",
    "large_photos",
    "image_files",
    "video",
    "multilayer",
    "regions",
    "scoring",
    "scoring_large",
    "learning",
    "hardware",
    "networks",
    "network_memory",
    "scaling",
    "large_images",
]


def main() -> None:
    failed_names = []
    for name in sys.argv[1:] or CPU_BENCHMARKS + ["gpu"] * bool(find_spec("cupy")):
        print(f"\n## {name}", flush=True)
        if subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")]).returncode:
            failed_names.append(name)
    if failed_names:
        sys.exit(f"Benchmarks failed: {', '.join(failed_names)}. They require the `peers` extra.")


if __name__ == "__main__":
    main()
