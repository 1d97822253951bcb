import os
import subprocess
import sys

import psutil
import pytest

from oomguard.diagnostics import processes
from oomguard.diagnostics.host_limits import find_limits
from oomguard.diagnostics.host_watch import HostWatch
from tests.host.parts import MIB, Hoarder, first_stop

both_versions = pytest.mark.parametrize("version", [1, 2])


def found(name):
    """The size and the use, in MiB, of each system limit with `name` in its name."""
    return [(one.size // MIB, one.measure() // MIB) for one in find_limits(None) if name in one.name]


@both_versions
def test_a_slurm_job_limits_the_tasks_inside_it(cgroups, version):
    cgroups.join("/slurm/job_7/step_0/task_0", version)
    cgroups.set("slurm/job_7/step_0/task_0", anon=100)
    cgroups.set("slurm/job_7/step_0", limit=900, anon=100)
    cgroups.set("slurm/job_7", limit=1000, anon=700, cache=200, shmem=50)
    cgroups.set("slurm/job_8", limit=10)
    assert found("of cgroup") == [(900, 100), (1000, 750)]


@both_versions
@pytest.mark.parametrize("path", ["/", "/kubepods/pod1/container"])
def test_a_container_sees_its_own_cgroup_at_the_top_of_the_mount(cgroups, version, path):
    cgroups.join(path, version, mounted=path)
    cgroups.set("", limit=500, anon=20)
    assert found("of cgroup") == [(500, 20)]


def test_version_1_tells_the_limit_of_a_hidden_pod(cgroups):
    cgroups.join("/pod/container", version=1, mounted="/pod/container")
    cgroups.set("", anon=20, hidden_limit=300)
    assert found("of cgroup") == [(300, 20)]


def test_a_cgroup_outside_the_mount_is_not_taken_for_the_one_at_its_top(cgroups):
    cgroups.join("/../elsewhere")
    cgroups.set("", limit=500)
    assert found("of cgroup") == []


@both_versions
@pytest.mark.parametrize(("mounted", "expected"), [("/..", [(500, 20)]), ("/../other", [])])
def test_under_enroot_the_mount_is_above_the_namespace(cgroups, version, mounted, expected):
    cgroups.join("/", version, mounted=mounted)
    cgroups.set("", limit=500, anon=20)
    assert found("of cgroup") == expected


@pytest.mark.parametrize(
    ("swap", "around", "size"), [(0, {}, 800), (4096, {}, 1000), (4096, {"swap_max": 0}, 800)]
)
def test_memory_high_is_a_limit_where_nothing_can_be_swapped(cgroups, tmp_path, swap, around, size):
    (tmp_path / "meminfo").write_text(f"MemTotal: 1 kB\nSwapTotal: {swap} kB\n")
    cgroups.join("/job/step")
    cgroups.set("job", **around)
    cgroups.set("job/step", limit=1000, high=800, anon=20)
    assert found("of cgroup") == [(size, 20)]


@pytest.mark.parametrize(
    ("settings", "enforced", "expected"),
    [
        ({"SLURM_MEM_PER_NODE": "900"}, None, [900]),
        ({"SLURM_MEM_PER_CPU": "200", "SLURM_CPUS_ON_NODE": "4"}, None, [800]),
        ({"SLURM_MEM_PER_NODE": "900"}, 900, []),
        ({"SLURM_MEM_PER_NODE": "0"}, None, []),
    ],
)
def test_slurms_allocation_counts_where_no_cgroup_holds_it(
    cgroups, monkeypatch, settings, enforced, expected
):
    cgroups.join("/job")
    cgroups.set("job", limit=enforced)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert [size for size, _ in found("Slurm")] == expected


def test_ranks_that_leak_past_slurms_allocation_are_warned_and_go_on(
    cgroups, monkeypatch, limit_with_room, lines
):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", str(2 * limit_with_room(60) // MIB))
    monkeypatch.setenv("SLURM_NTASKS_PER_NODE", "2")
    model = Hoarder()
    assert first_stop(HostWatch(None, model), (model.keep(4 * MIB) for _ in range(20))) is None
    [line] = lines()
    assert "(Slurm's allocation)" in line and "growth is in the main process" in line


def test_the_cache_of_zfs_counts_as_free(cgroups, tmp_path, monkeypatch):
    memory = psutil.virtual_memory()._replace(total=1000 * MIB, available=100 * MIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    (folder := tmp_path / "spl/kstat/zfs").mkdir(parents=True)
    (folder / "arcstats").write_text(f"name type data\nc_min 4 {50 * MIB}\nsize 4 {500 * MIB}\n")
    assert found("machine") == [(1000, 450)]


def test_without_proportional_sizes_the_processes_hold_no_more_than_the_machine(tmp_path, monkeypatch):
    """As in gVisor, where each forked worker would count its parent's heap again."""
    monkeypatch.setattr(processes, "PROC", tmp_path)
    with subprocess.Popen([sys.executable, "-c", "print(); input()"], stdin=-1, stdout=-1) as child:
        child.stdout.readline()
        (tmp_path / "meminfo").write_text("AnonPages: 1024 kB\n")
        holders = processes.measure_holders()
        child.communicate(os.linesep.encode())
    assert holders.child_count and holders.main + holders.children == MIB


def test_without_cgroups_the_machine_is_the_limit(cgroups):
    assert [one.size for one in find_limits(None)] == [psutil.virtual_memory().total]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [(950, 400)]),
        ({"RAY_memory_usage_threshold": "0.5"}, [(500, 400)]),
        ({"RAY_min_memory_free_bytes": str(10 * MIB)}, [(990, 400)]),
        ({"RAY_min_memory_free_bytes": str(500 * MIB)}, [(950, 400)]),
        ({"RAY_memory_monitor_refresh_ms": "0"}, []),
    ],
)
def test_ray_kills_below_the_containers_limit(cgroups, monkeypatch, settings, expected):
    cgroups.join("/")
    cgroups.set("", limit=1000, anon=400, cache=500)
    for name, value in {"RAY_RAYLET_PID": "1", **settings}.items():
        monkeypatch.setenv(name, value)
    assert found("Ray's") == expected


def test_ray_counts_the_slab_that_the_kernel_would_free(cgroups, monkeypatch):
    monkeypatch.setenv("RAY_RAYLET_PID", "1")
    cgroups.join("/")
    cgroups.set("", limit=1000, anon=400, cache=200, slab=300)
    assert (found("of cgroup"), found("Ray's")) == ([(1000, 400)], [(950, 700)])


def test_with_resource_isolation_ray_kills_at_the_mark_of_its_own_cgroup(cgroups, monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_RAYLET_PID", "1")
    (tmp_path / "meminfo").write_text("SwapTotal: 4096 kB\n")
    cgroups.join("/ray-node_7/user/workers")
    cgroups.set("ray-node_7/user", high=600, anon=100, slab=50)
    assert (600, 150) in found("Ray's")


def test_a_limit_above_the_systems_is_called_out(cgroups, lines):
    cgroups.join("/")
    cgroups.set("", limit=1000)
    find_limits(2000 * MIB)
    [line] = lines()
    assert "2.0 GiB is above the limit of cgroup" in line


@both_versions
def test_page_cache_that_fills_a_container_raises_no_alarm(cgroups, lines, version):
    cgroups.join("/", version)
    steps = (cgroups.set("", limit=1000, anon=300, cache=min(10 * step, 700)) for step in range(100))
    assert first_stop(HostWatch(None, Hoarder()), steps) is None
    assert lines() == []


@both_versions
def test_a_neighbour_that_fills_the_job_is_blamed(cgroups, limit_with_room, version):
    own = limit_with_room(0) // MIB
    cgroups.join("/job/task", version)
    steps = (cgroups.set("job", limit=own + 1000, anon=own + taken) for taken in range(0, 1000, 10))
    diagnosis = first_stop(HostWatch(None, Hoarder()), steps)
    assert diagnosis.cause == "other_process"
    assert f"cgroup {cgroups.mount / 'job'}" in diagnosis.text
    assert "grows by 10.0 MiB a step" in diagnosis.text


@pytest.mark.parametrize(("linux", "stops"), [(True, True), (False, False)])
def test_a_full_machine_stops_the_run_only_where_it_would_kill(cgroups, monkeypatch, lines, linux, stops):
    real = psutil.virtual_memory()
    monkeypatch.setattr(psutil, "LINUX", linux)

    def steps():
        for percent in range(50, 0, -1):
            memory = real._replace(available=real.total * percent // 100)
            yield monkeypatch.setattr(psutil, "virtual_memory", lambda memory=memory: memory)

    assert (first_stop(HostWatch(None, Hoarder()), steps()) is not None) == stops
    [line] = lines()
    assert "the machine's memory" in line
