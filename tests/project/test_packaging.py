"""The package as users install it, away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import oomguard
from tests.cli.commands import JOB
from tests.project.scripts import ROOT, needs_a_real_limit, python

OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--quiet"]


@pytest.fixture
def source(tmp_path):
    """A copy, because building writes into the tree. Its other folders must stay out of the package."""
    copy = tmp_path / "source"
    for folder in ("oomguard", "benchmarks", "examples"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, copy)
    return copy


def wheel(source):
    python("-m", "pip", "wheel", *OFFLINE, source, cwd=source.parent)
    (built,) = source.parent.glob("oomguard-*-py3-none-any.whl")
    return built


def git_url(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Everything"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    return f"git+{source.as_uri()}"


def files_in(package):
    return {path.relative_to(package) for path in package.rglob("*") if path.suffix in (".py", ".typed")}


@pytest.mark.slow
@needs_a_real_limit
@pytest.mark.parametrize("packed", [wheel, git_url])
def test_an_installed_copy_recovers_with_no_framework(source, tmp_path, packed):
    site = tmp_path / "site"
    python("-m", "pip", "install", *OFFLINE, "--target", site, packed(source), cwd=tmp_path)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"oomguard", "bin"}
    assert (site / f"oomguard-{oomguard.__version__}.dist-info").is_dir()
    assert files_in(site / "oomguard") == files_in(source / "oomguard")
    script = shutil.copy(Path(__file__).with_name("installed_run.py"), tmp_path)
    assert f"recovered with {site / 'oomguard'}" in python(script, cwd=tmp_path, PYTHONPATH=str(site))


@pytest.mark.slow
def test_the_commands_on_the_readmes_first_screen_run_as_printed(source, tmp_path):
    first_screen = (ROOT / "README.md").read_text().partition("\n## ")[0]
    install, *commands = re.findall(r"^```sh\n(.*?)^```", first_screen, re.MULTILINE | re.DOTALL)
    site, project = tmp_path / "site", tmp_path / "project"
    project.mkdir()
    shutil.copy(JOB, project / "train.py")
    path = os.pathsep.join([str(site / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    # To pip, 0 turns build isolation off.
    pip = {"PIP_TARGET": str(site), "PIP_NO_DEPS": "1", "PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    environment = os.environ | pip | {"PATH": path, "PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"}

    def shell(script, folder):
        done = subprocess.run(
            ["sh", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    shell(install, source)
    printed = shell("command -v oomguard\n" + "".join(commands), project)

    assert printed.startswith(str(site)) and "this job is protected" in printed
    assert "has been given a guard" in printed and (project / "weights.pt").exists()


def test_importing_loads_only_the_required_dependencies_and_does_not_start_cuda(tmp_path):
    script = (
        "import sys, torch, psutil, pynvml; before = set(sys.modules); import oomguard; "
        "assert not torch.cuda.is_initialized(); print(*sys.modules.keys() - before)"
    )
    loaded = {name.partition(".")[0] for name in python("-c", script, cwd=tmp_path).split()}
    assert loaded & packages_distributions().keys() <= {"oomguard", "torch"}
    assert "oomguard" in loaded
