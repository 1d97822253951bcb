"""Train a small transformer on Python's documentation while memory goes short and comes back.

It trains three times: with no limit, under a limit with no guard, and under the same limit with the guard.
"""

import argparse
import copy
import logging
import warnings
from pydoc_data.topics import topics

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import oomguard

BATCH_SIZE, CONTEXT, WIDTH, LAYERS, HEADS = 32, 128, 64, 4, 4
PADDING = -100
# A whole batch fits in the limit, but not in what the hog leaves of it.
LIMIT_MIB, HOG_MIB = 160, 100


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.SiLU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, hidden):
        query, key, value = self.project(hidden).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed(hidden)


class LanguageModel(L.LightningModule):
    """Predicts the next byte. Nothing in it knows of the guard."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def training_step(self, batch):
        inputs, targets = batch
        logits = self.head(self.blocks(self.embed(inputs) + self.positions))
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PADDING)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


class MemoryHog(L.Callback):
    """Holds memory for a part of the run, as another job on the device would."""

    def __init__(self, steps):
        self.steps, self.held = steps, None

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == self.steps.start:
            self.held = torch.ones(HOG_MIB * 2**20, dtype=torch.uint8, device=module.device)
        elif index == self.steps.stop:
            self.held = None


def paragraphs(count):
    """Paragraphs of uneven length, padded, so that the parts of a batch must not count equally."""
    found = {" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n")}
    texts = sorted(text.encode()[: CONTEXT + 1] for text in found if len(text) > 20)
    rows = [torch.tensor(list(texts[index % len(texts)])) for index in torch.randperm(max(count, len(texts)))]
    padded = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PADDING)[:count]
    return list(zip(padded[:, :-1].clamp(min=0), padded[:, 1:], strict=True))


def train(start, loader, *callbacks):
    """Train a copy of `start`, and return its weights."""
    model = copy.deepcopy(start)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(max_epochs=1, devices=1, callbacks=[*callbacks], enable_checkpointing=False, **quiet)
    trainer.fit(model, loader)
    print(f"Finished {trainer.global_step} steps with a loss of {trainer.callback_metrics['loss']:.4f}.")
    return weights_of(model)


def weights_of(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


def limited():
    if torch.cuda.is_available():  # cuBLAS's workspaces take up to 64 MiB, and should not count.
        nn.Linear(8, 8).cuda()(torch.ones(8, 8).cuda()).sum().backward()
    return oomguard.testing.memory_limit(f"{LIMIT_MIB}MiB")


def die(start, loader, hog):
    try:
        train(start, loader, hog)
    except RuntimeError as error:
        if not oomguard.is_oom(error):
            raise
        print(f"Died: {error}")
    else:
        raise SystemExit("The unguarded run survived, so the limit is too loose for this device.")
    hog.held = None


def main(steps, plot):
    torch.manual_seed(0)
    start, loader = LanguageModel(), DataLoader(paragraphs(steps * BATCH_SIZE), BATCH_SIZE)
    hog, guard = MemoryHog(range(steps // 5, 3 * steps // 5)), oomguard.OOMGuard()

    print(f"1. No limit, on {torch.accelerator.current_accelerator(check_available=True) or 'cpu'}.")
    expected = train(start, loader)

    shortage = f"another job takes {HOG_MIB} from step {hog.steps.start} to {hog.steps.stop}"
    print(f"\n2. A limit of {LIMIT_MIB} MiB, of which {shortage}.")
    with limited():
        die(start, loader, hog)

    print("\n3. The same, with callbacks=[oomguard.OOMGuard()].")
    with limited():
        weights = train(start, loader, hog, guard)

    print(f"\nLargest weight difference between runs 1 and 3: {(weights - expected).abs().max():.1e}")
    print(f"Largest change that training made to a weight: {(expected - weights_of(start)).abs().max():.1e}")
    if plot:
        guard.plot(plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50, help="optimizer steps in each run, 5 or more")
    parser.add_argument("--plot", metavar="FILE", help="save the guard's plot of the third run")
    arguments = parser.parse_args()
    if arguments.steps < 5:
        parser.error(f"--steps {arguments.steps} is too few. Give 5 or more.")
    for package in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(f"{package}.utilities.rank_zero").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    main(arguments.steps, arguments.plot)
