import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import sysconfig
import textwrap
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same

import nuvec as nv

TESTS = Path(__file__).parents[1]
EXAMPLE = TESTS.parent / "docs" / "examples" / "data_parallel.py"
MPIEXEC = shutil.which("mpiexec", path=sysconfig.get_path("scripts"))
pytestmark = pytest.mark.skipif(not (MPIEXEC and find_spec("mpi4py")), reason="needs mpi4py and the mpich wheel")

JOINED = """
import os, sys, time
import nuvec as nv
from nuvec import distributed as dist
rank = dist.init().rank()
"""


@contextmanager
def started(ranks, *arguments, **environment):
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *map(str, arguments)]
    inherited = {name: value for name, value in os.environ.items() if name != "NUVEC_NUM_THREADS"}
    inherited["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TESTS), inherited.get("PYTHONPATH")]))
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=inherited | environment, text=True, **pipes) as job:
        try:
            yield job
        finally:
            job.terminate()  # mpiexec passes it on to the ranks


def output_of(ranks, *arguments, fails=False, **environment):
    with started(ranks, *arguments, **environment) as job:
        output = job.communicate(timeout=600)[0]
    assert bool(job.returncode) == fails, output
    return output


def source(*parts):
    return "-c", "\n".join(map(textwrap.dedent, parts))


def assert_checks_pass(ranks, *names, **environment):
    output = output_of(ranks, TESTS / "distributed" / "checks.py", *names, **environment)
    assert sorted(re.findall(r"rank (\d) passed", output)) == list(map(str, range(ranks))), output


def test_two_ranks():
    assert_checks_pass(2)


def test_three_ranks():
    names = ["every_dtype_and_size", "trees_in_buckets", "groups", "program_order", "derivatives_of_each_op"]
    assert_checks_pass(3, *(f"check_{name}" for name in [*names, "disagreements"]))


@pytest.mark.long
def test_every_check_on_three_ranks():
    assert_checks_pass(3)


@pytest.mark.long
@pytest.mark.parametrize("name", ["higher_derivatives", "past_two_gibibytes"])
def test_long_checks(name):
    assert_checks_pass(2, f"long_check_{name}")


@pytest.mark.long
@pytest.mark.skipif(not find_spec("numba_cuda"), reason="needs numba-cuda")
def test_gpu_arrays_go_through_the_host():
    assert_checks_pass(2, "gpu_check", NUMBA_ENABLE_CUDASIM="1")


def test_training_matches_one_process_and_resumes(tmp_path):
    def train(ranks, steps, name):
        output = output_of(ranks, EXAMPLE, "--steps", steps, "--checkpoint", tmp_path / f"{name}.safetensors")
        checksums = output.partition("state:")[2].split()
        assert len(checksums) == ranks and len(set(checksums)) == 1, output
        return nv.load(tmp_path / f"{name}.safetensors"), dict(re.findall(r"step (\d+): loss (\S+)", output))

    alone = runpy.run_path(str(EXAMPLE))["train"](41, None)
    (two, losses), (three, _) = train(2, 41, "two"), train(3, 41, "three")
    assert float(losses["40"]) < 0.6 * float(losses["0"])
    for path, want in nv.tree.flatten(alone):
        np.testing.assert_allclose(two[path], want, atol=1e-4, err_msg=path)
        np.testing.assert_allclose(three[path], want, atol=1e-4, err_msg=path)
    train(2, 25, "resumed")
    resumed, losses = train(2, 41, "resumed")
    assert list(losses) == ["40"]
    assert_same(resumed, two)


ENDINGS = {
    "an exception": ("1 / 0 if rank else time.sleep(3600)", "rank 1 ends the job: ZeroDivisionError: division by zero"),
    "an early end": ("rank or dist.all_sum(1)", "rank 1 has ended, while rank 0 waits for it in all_sum"),
    "a failed step": (
        "nv.compile(lambda i: dist.all_sum(nv.ones(2)[i]))(nv.array(rank * 7))",
        "rank 1 ends the job: nuvec._core.base.errors.InvalidIndexError",
    ),
}
RARER_ENDINGS = {
    "an exit": ("sys.exit('no data') if rank else dist.recv(2, nv.int8, 1)", "no data"),
    "a crash": ("(print('gone', flush=True), os._exit(3)) if rank else dist.all_sum(1)", "gone"),
    "finalizing": ("sys.modules['mpi4py.MPI'].Finalize() if rank else dist.send(1, 1)", "rank 1 has ended"),
    "a failed array": (
        "with nv.deferred_errors(): dist.all_sum(nv.ones(2).reshape(2 + rank))",
        "rank 1 ends the job: nuvec._core.base.errors.InvalidValueError: reshape",
    ),
    "a lost message": ("dist.send(1, 1 - rank)", "ended without a recv"),
}


@pytest.mark.parametrize("name", [*ENDINGS, *(pytest.param(name, marks=pytest.mark.long) for name in RARER_ENDINGS)])
def test_one_rank_ends_the_job(name):
    line, message = (ENDINGS | RARER_ENDINGS)[name]
    assert message in output_of(2, *source(JOINED, line), fails=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("raise OSError('no data')", "rank 1 ends the job: OSError: no data"),
        ("nv.distributed, exit()", "rank 1 has ended"),
    ],
)
def test_a_rank_that_never_joins_ends_the_job(line, message):
    script = f"import os, nuvec as nv\nif os.environ['PMI_RANK'] == '1': {line}\nnv.distributed.all_sum(1)"
    assert message in output_of(2, "-c", script, fails=True)


def test_a_failing_rank_waits_for_none_that_never_starts_mpi():
    script = "import os, nuvec\n1 / int(os.environ['PMI_RANK'])"
    assert "rank 0 ends the job: ZeroDivisionError" in output_of(2, "-c", script, fails=True)


def test_a_waiting_rank_sleeps_and_can_be_interrupted():
    script = """
        sleep = time.sleep
        def nap(seconds):
            time.sleep = sleep
            print("napping", flush=True)
        if rank:
            import signal
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        dist.all_sum(0)
        if rank:
            sleep(3600)
        time.sleep = nap
        dist.all_sum(1)
    """
    handling = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"  # a shell may turn it off
    with started(2, *source(handling, JOINED, script)) as job:
        assert job.stdout.readline().strip() == "napping"
        job.send_signal(signal.SIGINT)
        assert "rank 0 ends the job: KeyboardInterrupt" in job.communicate(timeout=600)[0]


def test_a_job_without_mpi4py_is_an_error():
    output = output_of(2, *source("import sys; sys.modules['mpi4py'] = None", JOINED, "print('ran')"), fails=True)
    assert "(PMI_SIZE=2), but MPI cannot be loaded" in output and "nuvec[mpi]" in output and "ran\n" not in output


def test_ranks_share_the_cores_and_the_kernel_cache(tmp_path):
    script = """
        from nuvec._backends.cpu.runtime.threads import default_thread_count
        assert nv.get_num_threads() == (5 if rank else max(1, default_thread_count() // 2))
        assert rank == 0 or dist.recv((), nv.float32, 0).item() == 1
        result = nv.compile(lambda x: nv.sum(nv.exp(x)))(nv.zeros(1))
        rank or dist.send(result, 1)
        assert result.item() == 1 and ("numba" in sys.modules) == (rank == 0)
        child = "import nuvec as nv; assert nv.distributed.init().size() == 1"
        rank or __import__("subprocess").run([sys.executable, "-c", child], check=True)
        print("passed")
    """
    choosing = "import os, nuvec as nv; os.environ['PMI_RANK'] == '1' and nv.set_num_threads(5)"
    assert output_of(2, *source(choosing, JOINED, script), NUVEC_CACHE_DIR=str(tmp_path)).count("passed") == 2
