"""Measures start-up, compile time, cached and changing shapes, uncompiled ops, and crowded machines."""

import argparse

from bench.overheads import batches, crowding, in_numba, shapes, sizes, starting, tapes, uncompiled

PARTS = {
    "import": starting.imports,
    "first_call": starting.first_calls,
    "torch_compile": starting.torch_first_calls,
    "tapes": tapes.table,
    "batches": batches.table,
    "shapes": shapes.table,
    "sizes": sizes.table,
    "in_numba": in_numba.table,
    "small_ops": uncompiled.small,
    "gradients": uncompiled.gradients,
    "large_ops": uncompiled.large,
    "crowding": crowding.table,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.overheads", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=[p for p in PARTS if p != "torch_compile"])
    for part in parser.parse_args().parts:
        for line in PARTS[part]():
            print(line, flush=True)
        print()


if __name__ == "__main__":
    main()
