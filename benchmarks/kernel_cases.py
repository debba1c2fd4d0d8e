"""Runs the small cases on a GPU, for compute-sanitizer to watch. Needs no pytest."""

import argparse
import sys
import traceback
from collections.abc import Sequence

import torch

from benchmarks import cases, on_gpu
from gpusample.backends.cuda import sources


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.kernel_cases", description=__doc__)
    parser.add_argument("--compare", action="store_true", help="with the CPU's batches")
    compare, failed = parser.parse_args(argv).compare, []
    with on_gpu.counted_launches() as launches:
        for case in cases.cases():
            try:
                batches = case.epoch(torch.device("cuda"))
                if compare:
                    case.compare(batches)
            except Exception:
                traceback.print_exc()
                failed.append(case.name)
            print(f"{case.name}: {'FAILED' if case.name in failed else 'ok'}", flush=True)
    idle = sorted(sources.kernels().keys() - launches.keys())
    print(f"{len(launches)} kernels ran. Not reached: {idle}. Failed cases: {failed}.")
    return int(bool(failed or idle))


if __name__ == "__main__":
    sys.exit(main())
