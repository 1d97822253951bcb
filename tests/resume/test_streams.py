"""Hugging Face streams, interleaved, from local files."""

import json
import re

import datasets
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.project.scripts import ROOT, needs_a_real_limit, python
from tests.resume.parts import ROWS, SAMPLES, Fit, Learner, Samples, squeezing
from tests.runs import warnings_in


def write_sources(folder):
    """Two sources of two files each."""
    samples = Samples(noise=0)
    for file in range(4):
        rows = ({"id": index, "x": samples[index][1].tolist()} for index in range(file, SAMPLES, 4))
        (folder / f"{file % 2}-{file // 2}.jsonl").write_text("\n".join(map(json.dumps, rows)))


def interleaved(folder, buffer):
    files = [sorted(map(str, folder.glob(f"{source}-*.jsonl"))) for source in range(2)]
    sources = [datasets.IterableDataset.from_json(names, cache_dir=str(folder)) for names in files]
    stream = datasets.interleave_datasets(sources, stopping_strategy="all_exhausted")
    return stream.shuffle(seed=0, buffer_size=buffer) if buffer else stream


def collate(rows):
    return torch.tensor([row["id"] for row in rows]), torch.tensor([row["x"] for row in rows]).double()


class Reshuffling(Learner):
    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)


@pytest.mark.parametrize(
    ("kind", "buffer", "workers", "module", "reads_again"),
    [
        (DataLoader, 8, 2, Reshuffling, False),
        (StatefulDataLoader, 0, 0, Learner, False),
        (StatefulDataLoader, 8, 0, Reshuffling, True),  # Its state leaves the shuffle buffer out.
    ],
)
def test_each_sample_is_trained_on_once(tmp_path, device, caplog, kind, buffer, workers, module, reads_again):
    write_sources(tmp_path)
    options = {"collate_fn": collate, "num_workers": workers}
    fit = Fit(tmp_path / "stops", lambda: kind(interleaved(tmp_path, buffer), ROWS, **options), module)

    fit.finish_and_compare(fit.stop(squeezing(1, 3)))

    epochs = [fit.seen[start : start + SAMPLES] for start in range(0, len(fit.seen), SAMPLES)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(SAMPLES))] * 3
    assert ("Reading the epoch from its start" in caplog.text) == reads_again and not warnings_in(caplog)


@pytest.mark.slow
@needs_a_real_limit
def test_the_example(tmp_path):
    output = python(ROOT / "examples" / "streaming.py", cwd=tmp_path)

    before, after = map(int, re.search(r"(\d+) samples before the stop, (\d+) after", output).groups())
    assert before and after and "Each exactly once: True" in output and "Regressor.cache" in output
