"""Jobs on two hosts, which two_hosts.sh makes of network namespaces, and the watch on other hosts by itself."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import nuvec as nv
from distributed.test_jobs import EXAMPLE, JOINED, MPIEXEC, output_of, source
from nuvec.distributed import hosts

UNSHARE = ["unshare", "--user", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
TIMEOUT = 3
# With a wrong hardware address, packets vanish and neither side is told.
SILENCE = "ip neighbour replace 192.0.2.2 dev wire lladdr 2:0:0:0:0:9"
SILENCE += "; on_second ip neighbour replace 192.0.2.1 dev wire lladdr 2:0:0:0:0:9"
MEND = "ip neighbour flush dev wire nud all; on_second ip neighbour flush dev wire nud all"


@contextmanager
def on_two_hosts(*arguments):
    if not (MPIEXEC and all(map(shutil.which, ("unshare", "nsenter", "ip", "pgrep")))):
        pytest.skip("needs the mpich wheel, util-linux, iproute2 and procps")
    trial = [*UNSHARE, "sh", "-c", "ip link add type veth && mount -t sysfs sysfs /sys"]
    if (done := subprocess.run(trial, capture_output=True, text=True)).returncode:
        pytest.skip(f"this machine refuses network namespaces: {done.stderr.strip()}")
    command = [*UNSHARE, "bash", Path(__file__).with_name("two_hosts.sh"), MPIEXEC, sys.executable, *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=os.environ | {"NUVEC_LINK_TIMEOUT": str(TIMEOUT)}, text=True, **pipes) as job:
        try:
            yield job
        finally:
            job.kill()  # and with it all that is in its namespace


@pytest.mark.long
def test_the_example_gives_the_bits_of_one_host():
    with on_two_hosts(EXAMPLE) as job:
        output = job.communicate(timeout=600)[0]
    assert job.returncode == 0 and output.startswith(output_of(2, EXAMPLE)), output
    gradients = 100 * 2 * 162 * 4  # steps, directions, weights and bytes
    assert int(re.search(r"bytes on the wire: (\d+)", output)[1]) > gradients


@pytest.mark.long
@pytest.mark.parametrize(
    ("cut", "work"),
    [
        (SILENCE, "while True: dist.all_sum(1)"),
        (SILENCE, "while True: dist.all_sum(nv.zeros(1 << 24))"),
        (SILENCE, "dist.recv(1, nv.int8, 1) if rank == 0 else (time.sleep(1), dist.send(1, 0))"),
        (SILENCE, "time.sleep(1)"),
        ("on_second ip link set wire down", "while True: dist.all_sum(1)"),
    ],
    ids=["small sums", "large sums", "recv", "leaving", "unplugged"],
)
def test_a_cut_link_ends_the_job_on_both_hosts(cut, work):
    with on_two_hosts(*source(JOINED, "dist.all_sum(nv.zeros(1 << 24)); rank or print('up', flush=True)", work)) as job:
        assert job.stdout.readline() == "up\n"
        start = time.monotonic()
        output = job.communicate(cut + "\n", timeout=120)[0]
    assert f"the host of rank 1 (192.0.2.2) has not answered for {TIMEOUT} s" in output, output
    assert job.returncode and "ranks left: 0" in output and time.monotonic() - start > TIMEOUT


@pytest.mark.long
def test_neither_a_short_outage_nor_a_rank_that_holds_the_gil_ends_the_job():
    script = f"""
        import ctypes
        rank or print("up", flush=True)
        rank and ctypes.PyDLL(None).sleep({3 * TIMEOUT})
        print("sum", dist.all_sum(1).item())
    """
    with on_two_hosts(*source(JOINED, script)) as job:
        assert job.stdout.readline() == "up\n"
        output = job.communicate(f"sleep {TIMEOUT}; {SILENCE}; sleep {TIMEOUT / 2}; {MEND}\n", timeout=120)[0]
    assert job.returncode == 0 and output.count("sum") == 2, output


@pytest.mark.skipif(sys.platform != "linux", reason="other systems watch no host")
def test_a_host_is_lost_when_all_its_addresses_stay_silent(monkeypatch):
    watch = hosts.Hosts()
    loopback = next(address for address in watch.own if address[0] == "127.0.0.1")
    assert hosts._answering([loopback]) == {loopback}
    watch.close()

    first, second, hidden = (("first", 1), ("second", 1), ("hidden", 1))
    alive, clock = {first, second, loopback}, [0]
    monkeypatch.setattr(hosts, "_answering", alive.intersection)
    monkeypatch.setattr(hosts, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))

    def verdicts(*times, waiting_since=0):
        return [watch.lost(waiting_since) for clock[0] in times]

    watch.watch({1: [loopback, first, second], 2: [loopback, first, second], 3: [loopback, hidden]})
    alive.remove(first)
    assert verdicts(10, 100) == [None] * 2
    alive.remove(second)
    assert verdicts(200, 220) + verdicts(310, 330, waiting_since=300) == [None] * 4
    assert verdicts(341, waiting_since=300) == ["the host of rank 1 (first) has not answered for 30 s"]


@pytest.mark.parametrize("text", ["0", "-1", "nan", "30s"])
def test_a_bad_timeout_is_refused(monkeypatch, text):
    monkeypatch.setenv("NUVEC_LINK_TIMEOUT", text)
    with pytest.raises(nv.Error, match="NUVEC_LINK_TIMEOUT: must be a number of seconds"):
        hosts.link_timeout()
