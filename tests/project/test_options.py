import inspect
from dataclasses import asdict, fields
from pathlib import Path
from typing import get_type_hints

import pytest
from omegaconf import OmegaConf
from typing_extensions import Unpack

import oomguard
from oomguard import Guard, OOMGuard
from oomguard.options import GivenOptions, Options
from oomguard.units import parse_bytes
from tests.runs import network


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({"remedies": ["split", "fp8"]}, '"split", "checkpointing", "chunking", "offload" or "bf16"'),
        ({"remedies": ["split", "split"]}, "each at most once"),
        ({"remedies": None}, '"split"'),
        ({"micro_batch_size": 0}, "1 or more"),
        ({"micro_batch_size": 2.5}, "whole number"),
        ({"micro_batch_size": True}, "whole number"),
        ({"micro_batch_size": 2, "min_micro_batch_size": 4}, "4 or more"),
        ({"micro_batch_size": 2, "remedies": ["checkpointing"]}, 'includes "split"'),
        ({"min_micro_batch_size": "four"}, "whole number"),
        ({"grow": "never"}, "True or False"),
        ({"strict": 1}, '"auto", True, False'),
        ({"weighting": "tokens"}, '"auto", "samples" or "sum"'),
        ({"split": len}, "size(batch) and cut(batch, start, stop)"),
        ({"blocks": []}, "class names or module paths"),
        ({"batch_dim": [0, "last"]}, "whole number"),
        ({"wait": -1}, "0 or more"),
        ({"wait": float("nan")}, "0 or more"),
        ({"host_limit": "12G"}, "12GiB"),
        ({"host_limit": 0}, "above 0"),
        ({"host_limit": 0.8}, "not a share"),
        ({"host_limit": "1e999"}, "12GiB"),
        ({"on_failure": "ignore"}, '"raise" or "skip"'),
        ({"checkpoint_dir": 3}, "path of a directory"),
        ({"checkpoint_dir": "$NOT_SET_ANYWHERE/run"}, "NOT_SET_ANYWHERE, which is not set"),
        ({"checkpoint_dir": Path("s3://bucket/run")}, "both its slashes"),
    ],
)
@pytest.mark.parametrize("build", [OOMGuard, lambda **options: Guard(network(), **options)])
def test_a_wrong_value_is_refused_with_the_allowed_ones(build, options, allowed):
    with pytest.raises(ValueError, match=next(iter(options))) as refused:
        build(**options)

    assert allowed in str(refused.value)


def test_a_misspelt_option_gets_a_suggestion():
    with pytest.raises(TypeError, match="Did you mean 'micro_batch_size'"):
        Guard(network(), microbatch_size=4)


def test_config_containers_and_command_line_strings_become_plain_values():
    config = OmegaConf.create({"remedies": "split, bf16", "blocks": ["A"], "batch_dim": {"x": [1, None]}})

    options = Options.parse(config)

    assert (options.remedies, options.blocks) == (("split", "bf16"), ("A",))
    assert options.batch_dim == {"x": [1, None]} and type(options.batch_dim["x"]) is list


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("None", None),
        ("null", None),
        ("$HOME/a", "/home/me/a"),
        ("${HOME}/a", "/home/me/a"),
        ("~/a", "/home/me/a"),
    ],
)
def test_a_directory_is_read_as_it_was_meant(monkeypatch, typed, meant):
    monkeypatch.setenv("HOME", "/home/me")

    assert Options(checkpoint_dir=typed).checkpoint_dir == meant


def test_the_callback_spells_out_the_same_options_and_defaults():
    parameters = inspect.signature(OOMGuard).parameters

    assert list(parameters) == [field.name for field in fields(Options)]
    assert {name: parameter.default for name, parameter in parameters.items()} == asdict(Options())


def test_the_typed_options_are_those_of_the_callback():
    assert {**get_type_hints(GivenOptions), "return": type(None)} == get_type_hints(OOMGuard.__init__)
    assert not GivenOptions.__required_keys__


@pytest.mark.parametrize("name", ["Guard", "AccelerateGuard", "FabricGuard", "guard_trainer"])
def test_every_other_guard_takes_the_typed_options(name):
    annotation = inspect.signature(getattr(oomguard, name)).parameters["options"].annotation

    assert eval(annotation) == Unpack[GivenOptions]


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (1024, 1024),
        ("1.5 GiB", 3 * 2**29),
        ("12gb", 12 * 10**9),
        (" 512Mi ", 2**29),
        (2e9, 2 * 10**9),
        ("1e6", 10**6),
    ],
)
def test_sizes(size, expected):
    assert parse_bytes(size, "limit") == expected
