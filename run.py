"""Sets up a virtual environment and runs a job in it. It needs only Python 3.11 or later.

  python run.py train   train a classifier on handwritten digits
  python run.py test    run the tests on all cores
  python run.py bench   time nuvec beside llama.cpp, PyTorch, ONNX Runtime, JAX and NumPy
  python run.py docs    build the manual as a site, in build/site
  python run.py gpu     run the GPU's tests and benchmark in under eight minutes

Further arguments go to the job. The environment is .venv, or the folder that NUVEC_VENV names.
Only `gpu` installs nothing: it uses the Python that runs this script, and needs no network.
"""

from __future__ import annotations

import hashlib
import os
import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
JOBS = {  # the extra that each needs, and the arguments of python
    "train": ("demo", ["-m", "nuvec.demo"]),
    "test": ("test", ["-m", "pytest", "--numprocesses=logical", "--dist=worksteal"]),
    "bench": ("bench", ["-m", "bench"]),
    "docs": ("docs", ["-m", "mkdocs", "build"]),
}
GPU_JOB = ROOT / "tests" / "backends" / "gpu" / "on_hardware.py"


def succeeds(*command: object) -> bool:
    return subprocess.call([str(part) for part in command], cwd=ROOT) == 0


def interpreter(venv: Path) -> Path:
    return venv / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def create(venv: Path) -> None:
    # A set-up that was cut short leaves the interpreter without pip.
    if interpreter(venv).exists() and any(interpreter(venv).parent.glob("pip*")):
        return
    print(f"Creating {venv}", flush=True)
    if not succeeds(sys.executable, "-m", "venv", venv):
        sys.exit(f"Could not create {venv}. On Debian and Ubuntu, install the python3-venv package first.")


def install(venv: Path, extra: str) -> bool:
    """Install nuvec with an extra, unless that was done from this folder and this pyproject.toml."""
    stamp = venv / f"nuvec-{extra}.stamp"
    wanted = hashlib.sha256(os.fsencode(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if stamp.exists() and stamp.read_text() == wanted:
        return True
    print(f"Installing nuvec[{extra}] into {venv}. This happens once, and may take minutes.", flush=True)
    pip = [interpreter(venv), "-m", "pip", "install", "--disable-pip-version-check"]
    if not succeeds(*pip, "--editable", f".[{extra}]"):
        return False
    stamp.write_text(wanted)
    return True


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"nuvec needs Python 3.11 or later, but this is {sys.version.split()[0]}.")
    if arguments[:1] == ["gpu"]:
        sys.argv[1:] = arguments[1:]
        return runpy.run_path(str(GPU_JOB))["main"]()
    if not arguments or arguments[0] not in JOBS:
        wants_help = arguments[:1] in (["-h"], ["--help"])
        print(__doc__, file=sys.stdout if wants_help else sys.stderr)
        return 0 if wants_help else 2
    extra, command = JOBS[arguments[0]]
    venv = Path(os.environ.get("NUVEC_VENV") or ROOT / ".venv").resolve()
    create(venv)
    if not install(venv, extra):
        sys.exit(f"Could not install nuvec[{extra}]; pip says why above.")
    # With the CUDA compiler, the tests build GPU kernels even where there is no GPU.
    if extra == "test" and sys.platform == "linux" and not install(venv, "test-cuda"):
        print("Could not install nuvec[test-cuda], so the tests that need it will be skipped.", file=sys.stderr)
    # pip builds llama.cpp for this CPU, which takes minutes and a C++ compiler.
    if extra == "bench" and not install(venv, "bench-llama"):
        print("Could not install nuvec[bench-llama], so llama.cpp will be left out.", file=sys.stderr)
    return subprocess.call([str(interpreter(venv)), *command, *arguments[1:]], cwd=ROOT)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
