"""Every option, from YAML and from the command line, through Hydra and through LightningCLI."""

import dataclasses
import sys

import hydra
import lightning as L
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

import oomguard
from oomguard.options import Options
from tests import runs
from tests.project.scripts import ROOT


def targets_in(batch):
    return (batch[1] != -100).sum()


@dataclasses.dataclass
class Rows:
    field: int = 0

    def size(self, batch):
        return len(batch[self.field])

    def cut(self, batch, start, stop):
        return [field[start:stop] for field in batch]


PLAIN = {
    "enabled": False,
    "remedies": ["checkpointing", "split", "bf16"],
    "micro_batch_size": 8,
    "min_micro_batch_size": 2,
    "grow": False,
    "blocks": ["Block", "decoder.layers"],
    "batch_dim": [1, None],
    "strict": True,
    "wait": 2.5,
    "host_limit": "12GiB",
    "on_failure": "skip",
    "checkpoint_dir": "rescued",
}
EVERY_OPTION = Options(**PLAIN, weighting=targets_in, split=Rows(1))
FOR_HYDRA = {
    "weighting": {"_target_": f"{__name__}.targets_in", "_partial_": True},
    "split": {"_target_": f"{__name__}.Rows", "field": 1},
}
FOR_CLI = {
    "weighting": f"{__name__}.targets_in",
    "split": {"class_path": f"{__name__}.Rows", "init_args": {"field": 1}},
}
OTHER_FORMS = [
    ("remedies", "split"),
    ("remedies", []),
    ("weighting", "sum"),
    ("batch_dim", 1),
    ("batch_dim", {"inputs": 1, "labels": 0}),
    ("wait", 0),
    ("host_limit", "auto"),
    ("host_limit", 2**33),
]


def typed(value):
    """As one types it after the "=" of an argument."""
    return yaml.safe_dump([value], default_flow_style=True, width=1000).strip()[1:-1]


def options_of(guard):
    options = guard._options
    function = getattr(options.weighting, "func", options.weighting)  # Hydra makes a partial of it.
    return dataclasses.replace(options, weighting=function)


def test_these_tests_change_every_option():
    assert [name for name, value in vars(Options()).items() if vars(EVERY_OPTION)[name] == value] == []


@pytest.fixture
def from_hydra(tmp_path, monkeypatch):
    def run(*arguments, config=None):
        """The guard that a Hydra app builds: from the example's configs, or from these options in YAML."""
        folder, guards = ROOT / "examples/hydra_app/conf", []
        if config is not None:
            folder, callbacks = tmp_path, {"oom_guard": {"_target_": "oomguard.OOMGuard", **config}}
            (tmp_path / "train.yaml").write_text(yaml.safe_dump({"callbacks": callbacks}))

        @hydra.main(config_path=str(folder), config_name="train", version_base="1.3")
        def app(config):
            guards.append(hydra.utils.instantiate(config.callbacks.oom_guard))

        keep_logging = ["hydra/job_logging=none", "hydra/hydra_logging=none"]
        monkeypatch.setattr(sys, "argv", ["train.py", *keep_logging, *arguments])
        app()
        return guards[0]

    monkeypatch.chdir(tmp_path)
    return run


def test_the_hydra_example_lists_every_option_with_its_default(from_hydra):
    listed = yaml.safe_load((ROOT / "examples/hydra_app/conf/callbacks/oom_guard.yaml").read_text())
    assert listed["oom_guard"].keys() == {"_target_", *vars(Options())}
    assert options_of(from_hydra()) == Options()


def test_hydra_yaml(from_hydra):
    assert options_of(from_hydra(config=PLAIN | FOR_HYDRA)) == EVERY_OPTION


def test_hydra_command_line(from_hydra):
    arguments = (f"callbacks.oom_guard.{name}={typed(value)}" for name, value in (PLAIN | FOR_HYDRA).items())
    assert options_of(from_hydra(*arguments)) == EVERY_OPTION


@pytest.mark.parametrize(("name", "value"), OTHER_FORMS)
def test_hydra_takes_each_form_of_a_value(from_hydra, name, value):
    assert options_of(from_hydra(f"callbacks.oom_guard.{name}={typed(value)}")) == Options(**{name: value})


def test_hydra_takes_every_option_as_text_from_the_environment(from_hydra, monkeypatch):
    for name, value in PLAIN.items():
        monkeypatch.setenv(name.upper(), typed(value))

    guard = from_hydra(config={name: f"${{oc.env:{name.upper()}}}" for name in PLAIN})

    assert options_of(guard) == Options(**PLAIN)


def test_hydra_shows_the_allowed_values(from_hydra, capsys):
    with pytest.raises(SystemExit):
        from_hydra("callbacks.oom_guard.on_failure=ignore")
    assert 'Give "raise" or "skip"' in capsys.readouterr().err


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.network = runs.network()

    def training_step(self, batch):
        return runs.token_loss(self.network, batch)

    def configure_optimizers(self):
        return runs.adamw(self.parameters())


@pytest.fixture
def from_cli(tmp_path, monkeypatch):
    def run(*arguments, config=None):
        trainer = {"accelerator": "cpu", "max_epochs": 1, "logger": False, "enable_checkpointing": False}
        if config is None:
            arguments = ["--trainer.callbacks+=oomguard.OOMGuard", *arguments]
        else:
            trainer["callbacks"] = [{"class_path": "oomguard.OOMGuard", "init_args": config}]
        (tmp_path / "given.yaml").write_text(yaml.safe_dump({"trainer": trainer}))
        monkeypatch.setattr(sys, "argv", ["train.py", "--config=given.yaml", *arguments])
        cli = LightningCLI(Module, run=False, seed_everything_default=False)
        return cli, next(each for each in cli.trainer.callbacks if isinstance(each, oomguard.OOMGuard))

    monkeypatch.chdir(tmp_path)
    return run


def test_cli_yaml_and_the_config_that_it_saves(from_cli):
    cli, guard = from_cli(config=PLAIN | FOR_CLI)
    assert options_of(guard) == EVERY_OPTION
    (saved,) = yaml.safe_load(cli.parser.dump(cli.config))["trainer"]["callbacks"]
    assert options_of(from_cli(config=saved["init_args"])[1]) == EVERY_OPTION
    assert saved["class_path"] == "oomguard.OOMGuard"


def test_cli_command_line(from_cli):
    arguments = (f"--trainer.callbacks.{name}={typed(value)}" for name, value in (PLAIN | FOR_CLI).items())
    assert options_of(from_cli(*arguments)[1]) == EVERY_OPTION


@pytest.mark.parametrize(("name", "value"), OTHER_FORMS)
def test_cli_takes_each_form_of_a_value(from_cli, name, value):
    _, guard = from_cli(f"--trainer.callbacks.{name}={typed(value)}")
    assert options_of(guard) == Options(**{name: value})


@pytest.mark.parametrize("tool", ["hydra", "cli"])
def test_a_configured_function_and_splitter_recover(device, from_hydra, from_cli, tool):
    cli, guard = from_cli(config=FOR_CLI)
    if tool == "hydra":
        guard = from_hydra(config=FOR_HYDRA)
        cli.trainer.callbacks[:] = [guard]
    batches = runs.padded_batches(3, 16)
    expected = runs.train(cli.model.network, batches)
    with runs.room_for(5, cli.model.network, batches[0]):
        cli.trainer.fit(cli.model, iter(batches))
    assert guard.stats.ooms > 0
    runs.assert_same_weights(cli.model.network, expected.model)
