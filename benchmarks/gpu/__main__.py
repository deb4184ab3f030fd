"""Check Mercer on a GPU against the CPU, and time it against its peers.

Each section can run alone, and prints each row as it is measured.
``--device torch:cpu --scale 0.01`` tests the script itself on a machine with no GPU.
"""

import argparse
import os
from pathlib import Path

import torch

from benchmarks.gpu import agreement, speed
from benchmarks.gpu.measurement import FAILED, Settings

SECTIONS = {
    "agreement": agreement.compare_estimators,
    "products": speed.time_products,
    "svm": speed.time_svms,
    "ridge": speed.time_exact_ridge,
    "nystroem": speed.time_nystroem_ridge,
    "process": speed.time_gaussian_process,
}


def main() -> None:
    """Print the requested sections, and exit with status 1 if one of Mercer's results is wrong."""
    parser = argparse.ArgumentParser(prog="benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the sizes")
    parser.add_argument("--data", type=Path, help="a directory of .npz files; else generated data")
    parser.add_argument("--only", nargs="*", choices=SECTIONS, default=list(SECTIONS))
    options = parser.parse_args()
    settings = Settings(options.device, options.scale, options.data)
    name = torch.cuda.get_device_name(options.device) if settings.is_gpu else options.device
    print(f"{name}, {os.cpu_count()} processor cores, PyTorch {torch.__version__}")
    has_failed = False
    for section in options.only:
        print(f"\n{SECTIONS[section].__doc__}", flush=True)
        for line in SECTIONS[section](settings):
            print(line, flush=True)
            has_failed |= FAILED in line
    raise SystemExit(has_failed)


if __name__ == "__main__":
    main()
