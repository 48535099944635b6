"""Runs the property tests on one new seed after another, until one fails or the time is up."""

import argparse
import random
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, help="the first seed, to repeat a failure")
    arguments = parser.parse_args()
    seed = random.randrange(10**9) if arguments.seed is None else arguments.seed
    deadline = time.monotonic() + 60 * arguments.minutes
    while time.monotonic() < deadline:
        print(f"Seed {seed}", flush=True)
        options = ["-m", "hypothesis", "--hypothesis-profile=random", f"--hypothesis-seed={seed}"]
        if status := subprocess.call([sys.executable, "-m", "pytest", "-qx", *options], cwd=ROOT):
            return status
        seed += 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
