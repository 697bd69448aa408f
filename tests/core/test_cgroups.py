"""Limits are read from made-up trees of control groups, laid out as Slurm, systemd and Docker do."""

import sys

import pytest

from nuvec._core.base.cgroups import cpu_quota
from nuvec._core.base.limits import host_memory

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the trees have POSIX paths")

MACHINE = 110 * 1024, 65 * 1024
V2 = "30 23 0:26 {} TREE rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "31 23 0:27 {0} TREE/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 23 0:28 {0} TREE/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
    "33 23 0:29 {0} TREE/memory rw - cgroup cgroup rw,memory\n"
)


def v2(group, cpu="max", limit="max", used=9000):
    files = {
        "cpu.max": f"{cpu} 100000",
        "memory.max": limit,
        "memory.current": used,
        "memory.stat": "file 2000",
    }
    return {f"{group}/{name}": text for name, text in files.items()}


def v1(group, cpu=-1, limit=9223372036854771712, used=9000):
    return {
        f"cpu,cpuacct/{group}/cpu.cfs_quota_us": cpu,
        f"cpu,cpuacct/{group}/cpu.cfs_period_us": 100000,
        f"memory/{group}/memory.limit_in_bytes": limit,
        f"memory/{group}/memory.usage_in_bytes": used,
        f"memory/{group}/memory.stat": "cache 5\ntotal_cache 2000",
    }


def in_v1(group):
    return f"5:cpuset:/other\n4:cpu,cpuacct:{group}\n3:memory:{group}\n1:name=systemd:/\n0::/\n"


CASES = {
    "no limit": ("0::/a\n", V2.format("/"), v2("a"), None, MACHINE),
    "a container": ("0::/\n", V2.format("/"), v2(".", 150000, 10000), 2, (10000, 3000)),
    "a job's limit binds its task": (
        "0::/job_7/step_0/task_0\n",
        V2.format("/"),
        v2("job_7", 400000, 20000) | v2("job_7/step_0") | v2("job_8", 100000, 10),
        4,
        (20000, 13000),
    ),
    "a slice that others have filled": (
        "0::/user.slice/a:b.scope\n",
        V2.format("/"),
        v2("user.slice", 800000, 50000, 51000) | v2("user.slice/a:b.scope", 300000, 20000),
        3,
        (20000, 1000),
    ),
    "an escaped name": ("0::/a\\x2db/c\n", V2.format("/a\\134x2db"), v2("c", 100000, 10000), 1, (10000, 3000)),
    "a mount of another group": ("0::/a\n", V2.format("/b"), v2(".", 100000, 10000), None, MACHINE),
    "version 1, no limit": (in_v1("/a"), V1.format("/"), v1(".") | v1("a"), None, MACHINE),
    "version 1, a job": (
        in_v1("/slurm/job_7/step_0"),
        V1.format("/") + V2.format("/"),
        v1("slurm/job_7", 300000, 10000) | v1("slurm/job_7/step_0"),
        3,
        (10000, 3000),
    ),
    "version 1, within a container": (
        in_v1("/docker/f00/service"),
        V1.format("/docker/f00"),
        v1(".", 200000, 50000) | v1("service", limit=10000),
        2,
        (10000, 3000),
    ),
    "no groups": ("", "", {}, None, MACHINE),
}


@pytest.mark.parametrize(("own", "mounts", "files", "cores", "memory"), CASES.values(), ids=CASES)
def test_the_tightest_limit_of_the_group_and_its_ancestors_counts(tmp_path, own, mounts, files, cores, memory):
    tree = tmp_path / "control groups"
    mounts = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + mounts.replace("TREE", str(tree).replace(" ", "\\040"))
    meminfo = "MemTotal: 100 kB\nMemAvailable:  60 kB\nSwapTotal: 10 kB\nSwapFree: 5 kB"
    written = {tmp_path / "self/cgroup": own, tmp_path / "self/mountinfo": mounts, tmp_path / "meminfo": meminfo}
    for path, text in (written | {tree / name: text for name, text in files.items()}).items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert (cpu_quota(tmp_path), host_memory(tmp_path)) == (cores, memory)


def test_a_system_without_groups_has_no_quota(tmp_path):
    assert cpu_quota(tmp_path) is None
