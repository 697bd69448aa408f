"""A process that is killed while it saves leaves a whole checkpoint, and litter that the next save clears."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import run_python

import nuvec as nv
from nuvec._frontend.files import staging

INDEX = "model.safetensors.index.json"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    "others", [["graph.nvgraph"], pytest.param(["a.safetensors", "a.npz"], marks=pytest.mark.long)]
)
def test_a_kill_before_each_call_to_the_file_system(tmp_path, others):
    """Each save also clears up after the last, so some kills strike there."""
    source = f"""
        import itertools, os, signal, sys, numpy as np, nuvec as nv
        from pathlib import Path
        from nuvec.autograd import Graph, tracked, trained

        def save(path, number):
            parts = [np.full(4, number, "f"), np.full(4, number, "f")]
            if path.suffix == ".nvgraph":
                x = tracked(np.ones(4, "f"))
                return Graph(x, x * trained(parts[0]) * trained(parts[1])).save(path)
            nv.save(path, parts, **dict(max_shard_size=1) if path.suffix == ".json" else {{}})

        def saved(path):
            parts = Graph.load(path).weights if path.suffix == ".nvgraph" else nv.load(path).values()
            (number,) = {{value for part in parts for value in part.tolist()}}
            return number

        def killed(path, number, point):
            if not (child := os.fork()):
                events, kinds = itertools.count(), ("open", "os.", "shutil.", "fcntl.")
                is_due = lambda event: event.startswith(kinds) and next(events) == point
                sys.addaudithook(lambda event, _: is_due(event) and os.kill(os.getpid(), signal.SIGKILL))
                save(path, number)
                os._exit(0)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            assert status in (0, -signal.SIGKILL)
            return status

        for name in {[INDEX, *others]}:
            folder = Path({str(tmp_path)!r}, name)
            folder.mkdir()
            save(folder / name, 0)
            files, old, outcomes = len(os.listdir(folder)), 0, set()
            for point in itertools.count():
                was_killed, now = killed(folder / name, point + 1, point), saved(folder / name)
                assert now in (old, point + 1) and len(os.listdir(folder)) <= 2 * files + 1, (name, point)
                outcomes.add((bool(was_killed), now == old))
                if not was_killed:
                    break
                old = now
            assert len(os.listdir(folder)) == files, os.listdir(folder)
            assert outcomes == {{(True, True), (True, False), (False, False)}}
            print(name, point)
    """
    print(run_python(source, timeout=300))


@pytest.mark.parametrize("name", ["run.safetensors", "run.npz"])
def test_a_kill_in_the_middle_of_writing(tmp_path, name):
    path = tmp_path / name
    save = f"nv.save({str(path)!r}, [nv.full(10, number), nv.full(2_000_000, number)])"
    source = f"import nuvec as nv\nfor number in range(10**6): {save}; print(flush=True)"
    with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE) as child:
        assert child.stdout.readline()
        while child.poll() is None and len(os.listdir(tmp_path)) == 1:
            time.sleep(0.001)
        child.kill()
    small, large = map(np.asarray, nv.load(path).values())
    assert large.size == 2_000_000 and set(small) == set(np.unique(large)) == {small[0]}
    nv.save(tmp_path / "later.npz", [nv.ones(1)])
    assert set(os.listdir(tmp_path)) == {name, "later.npz"}


def test_a_save_that_is_still_running_is_left_alone(tmp_path):
    with staging.replacing(tmp_path / "slow") as new:
        new.write_text("whole")
        staging._sweep.cache_clear()
        nv.save(tmp_path / "quick.npz", [nv.ones(1)])
    assert (tmp_path / "slow").read_text() == "whole"


def test_what_another_machine_left_is_cleared_after_a_day(tmp_path):
    fresh, stale = (Path(tmp_path, f".nuvec-elsewhere-{number}.partial") for number in range(2))
    for stage in (fresh, stale):
        stage.mkdir()
    os.utime(stale, (0, time.time() - 25 * 3600))
    nv.save(tmp_path / "run.npz", [nv.ones(1)])
    assert set(os.listdir(tmp_path)) == {fresh.name, "run.npz"}
