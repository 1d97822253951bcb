import psutil
import pytest

from oomguard.memory.host import HostWatch
from oomguard.memory.host.limits import find_limits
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
