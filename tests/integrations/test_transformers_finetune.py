"""`examples/finetune.py`, on the real pretrained model."""

import re

import huggingface_hub
import pytest

from tests.project.scripts import ROOT, needs_a_real_limit, python

FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer*.json",
    "vocab.json",
    "merges.txt",
]
# Only with LoRA, and on short rows. In full, a batch that outweighs AdamW's state takes too long.
SHORTENED = """
import finetune

finetune.LENGTH = 32
finetune.main(["--lora", "--steps=3", "--free=150MiB"])
"""


@pytest.mark.slow
@pytest.mark.download
@needs_a_real_limit
def test_the_fine_tune_survives_a_limit_that_kills_it_unguarded():
    try:
        huggingface_hub.snapshot_download("distilbert/distilgpt2", allow_patterns=FILES)
    except Exception as error:  # The hub's client has several unrelated errors for being out of reach.
        pytest.skip(f"distilbert/distilgpt2 cannot be had: {error}")

    printed = python("-c", SHORTENED, cwd=ROOT / "examples", HF_HUB_OFFLINE="1", PYTHONDONTWRITEBYTECODE="1")

    rows = re.findall(r"^ +\d+ +([\d.]+) +([\d.]+)$", printed, re.MULTILINE)
    unlimited, guarded = ([float(loss) for loss in column] for column in zip(*rows, strict=True))
    assert len(rows) == 3 and guarded == pytest.approx(unlimited, abs=1e-3)
    assert "the unguarded run dies" in printed and "Running it as" in printed and "Result: exact." in printed
