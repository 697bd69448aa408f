"""Runs the notebooks and stores their outputs in them: `python docs/tutorials/refresh.py [notebook ...]`."""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))
SETTINGS = {  # plots are stored, and notes about downloads are not
    "MPLBACKEND": "module://matplotlib_inline.backend_inline",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
}


def executed(path, **environment):
    """The notebook with fresh outputs. A cell that raises makes this raise."""
    notebook = nbformat.read(path, 4)
    with tempfile.TemporaryDirectory() as folder:
        # Kernels that start at the same time may pick the same TCP port.
        sockets = {} if os.name == "nt" else {"transport": "ipc", "ip": f"{folder}/kernel"}
        client = NotebookClient(
            notebook, AsyncKernelManager(**sockets), record_timing=False, coalesce_streams=True, startup_timeout=300
        )
        environment["IPYTHONDIR"] = folder  # leaves the user's start-up files and history alone
        client.execute(cwd=path.parent, env=os.environ | SETTINGS | environment, cleanup_kc=True)
    notebook.metadata.language_info = {"name": "python"}  # without versions, which would change with each machine
    return notebook


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        print(path.name, flush=True)
        nbformat.write(executed(path), path)
