"""The code in the README and the docs runs, and their links lead somewhere."""

import re
from pathlib import Path

import lightning.pytorch as L
import pytest
import torch
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

import oomguard
from tests.integrations.loops import fresh_accelerator

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OTHER_PAGES = ["CONTRIBUTING.md", "CHANGELOG.md", "benchmarks/README.md", "tests/emucuda/README.md"]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


class Language(L.LightningModule):
    def __init__(self):
        super().__init__()
        sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
        self.model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def what_a_reader_has():
    """The names that the pages take for granted."""
    module, accelerator = Language(), fresh_accelerator()
    optimizer = module.configure_optimizers()
    samples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (8, 8))]
    return {
        "L": L,
        "oomguard": oomguard,
        "torch": torch,
        "accelerator": accelerator,
        "build_dataset": lambda: samples,
        "loader": DataLoader(samples, batch_size=4),
        "model": module.model,
        "module": module,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.ConstantLR(optimizer),
        "trainer": L.Trainer(max_epochs=1, callbacks=[oomguard.OOMGuard()]),
    }


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda p: p.name
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = what_a_reader_has()

    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, page, "exec"), names)

    assert "__builtins__" in names, "no block has run"


def test_each_recipe_names_scenarios_that_exist():
    rows = [line for line in (ROOT / "docs/recipes.md").read_text().splitlines() if line.startswith("| ")]
    for row in rows[1:]:
        links = re.findall(r"\[(`[^]]*)\]\(\.\./(tests/[^)]*)\)", row)
        assert links, row
        for names, file in links:
            defined = re.findall(r"^(?:class|def) (\w+)", (ROOT / file).read_text(), re.MULTILINE)
            assert set(re.findall(r"\w+", names)) <= set(defined), row


@pytest.mark.parametrize(
    "page", [*PAGES, *(ROOT / name for name in OTHER_PAGES)], ids=lambda page: str(page.relative_to(ROOT))
)
def test_the_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text())
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]
