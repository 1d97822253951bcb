"""sentence-transformers' trainer, MONAI under Lightning, diffusers under Accelerate, and a vision model."""

import copy
import os
from contextlib import nullcontext
from unittest import mock

import diffusers
import lightning.pytorch as L
import pytest
import sentence_transformers as st
import torch
import torch.nn.functional as F
import transformers
from sentence_transformers.sentence_transformer import losses

import oomguard
from tests import runs, tinydevice
from tests.integrations import loops, modules, trainers
from tests.integrations.texts import texts, tokenizer

with mock.patch.dict(os.environ):  # MONAI enlarges cuBLAS's workspaces, for every later test too.
    import monai

pytestmark = pytest.mark.any_device(default_device=False)


def sentence_trainer(directory, loss):
    options = {"per_device_train_batch_size": 32, "per_device_eval_batch_size": 64, "eval_strategy": "epoch"}
    arguments = trainers.arguments_for(st.SentenceTransformerTrainingArguments, directory, **options)
    model = st.SentenceTransformer(str(directory / "encoder"), device=tinydevice.DEVICE).double()
    data = texts("anchor", "positive", count=64)
    if loss is losses.CosineSimilarityLoss:
        data = data.add_column("score", torch.linspace(0, 1, 64).tolist())
        objective = loss(model, lambda scores, labels: (scores - labels).square().mean())  # For float64.
    else:
        objective = loss(model)
    return st.SentenceTransformerTrainer(model, arguments, data, data, objective)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("loss", "remedy"),
    [
        pytest.param(losses.MultipleNegativesRankingLoss, "chunking", marks=pytest.mark.slow),
        (losses.CosineSimilarityLoss, "split"),
    ],
)
def test_sentence_transformers(device, tmp_path, loss, remedy):
    sizes = {"hidden_size": 16, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    rates = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "max_position_embeddings": 32}
    config = transformers.BertConfig(vocab_size=32, **sizes, **rates)
    transformers.BertModel(config).save_pretrained(tmp_path / "encoder")
    tokenizer().save_pretrained(tmp_path / "encoder")
    plain, trainer = sentence_trainer(tmp_path, loss), sentence_trainer(tmp_path, loss)
    needed = device.needed_by(plain.train)
    guard = oomguard.guard_trainer(trainer)

    with device.free(needed / 5):
        trainer.train()

    trainers.assert_recovered(trainers.result_of(trainer, guard), trainers.result_of(plain))
    assert remedy in guard.stats.remedies


class Segmenter(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = monai.networks.nets.UNet(
            3, 1, 2, channels=(4, 8), strides=(2,), num_res_units=1
        ).double()
        self.loss = monai.losses.DiceCELoss(to_onehot_y=True, softmax=True)
        self.dice = monai.metrics.DiceMetric()

    def training_step(self, batch, batch_idx):
        return self.loss(self.network(batch["image"]), batch["label"])

    def validation_step(self, batch, batch_idx):
        scores = monai.inferers.sliding_window_inference(batch["image"], (16, 16, 8), 64, self.network)
        self.dice(scores.argmax(1, keepdim=True), batch["label"])

    def on_validation_epoch_end(self):
        self.log_dict({"dice": self.dice.aggregate().item(), "scans": float(len(self.dice.get_buffer()))})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_monai_under_lightning(device):
    def scans(count):
        images = [monai.data.MetaTensor(torch.randn(1, 16, 16, 16).double()) for _ in range(count)]
        return monai.data.list_data_collate([{"image": one, "label": (one > 0).long()} for one in images])

    module, batches, validation, guard = Segmenter(), [scans(8), scans(8)], [scans(20)], oomguard.OOMGuard()
    plain = []
    needed = device.needed_by(lambda: plain.append(modules.fit(module, batches, validation=validation)))

    guarded = modules.fit(module, batches, guard, validation=validation, limit=device.free(needed * 0.3))

    assert guard.stats.exact and "split" in guard.stats.remedies and "in evaluation" in guard.report()
    modules.assert_same_fit(guarded, plain[0], rtol=0, atol=1e-6)


def denoise(network, batches, guarded=False, limit=None):
    """The noise is drawn outside the step, so that a split batch sees the same numbers."""
    torch.manual_seed(1)
    accelerator, schedule = loops.fresh_accelerator(), diffusers.DDPMScheduler()
    network = copy.deepcopy(network)
    network, optimizer = accelerator.prepare(network, torch.optim.SGD(network.parameters(), lr=0.1))
    guard = oomguard.AccelerateGuard(accelerator, network, optimizer) if guarded else None

    def loss(batch):
        return F.mse_loss(network(schedule.add_noise(*batch), batch[2]).sample, batch[1])

    with limit or nullcontext():
        for images in batches:
            batch = images, torch.randn_like(images), torch.randint(1000, (len(images),))
            batch = [field.to(accelerator.device) for field in batch]
            guard.backward(loss, batch) if guard else accelerator.backward(loss(batch))
            (guard or optimizer).step()
            optimizer.zero_grad()
    return network, guard


def test_diffusers_under_accelerate(device):
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    sizes = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4}
    network = diffusers.UNet2DModel(16, **blocks, **sizes).double()
    batches, plain = list(torch.randn(2, 16, 3, 16, 16).double()), []
    needed = device.needed_by(lambda: plain.extend(denoise(network, batches)))

    guarded, guard = denoise(network, batches, guarded=True, limit=device.free(needed / 3))

    assert guard.stats.ooms and guard.stats.exact
    runs.assert_same_weights(guarded, plain[0])


IMAGE, START = 30, 29


def vision_language_batch(grids_of_samples, width=40):
    ids = torch.randint(2, START, (len(grids_of_samples), width))
    for row, grids in zip(ids, grids_of_samples, strict=True):
        tokens = [token for _, high, wide in grids for token in (START, *[IMAGE] * (high * wide // 4), 2)]
        row[: len(tokens)] = torch.tensor(tokens)
    grid = torch.tensor([grid for grids in grids_of_samples for grid in grids])
    return {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "mm_token_type_ids": (ids == IMAGE).long(),
        "labels": ids.masked_fill(ids == IMAGE, -100),
        "pixel_values": torch.randn(int(grid.prod(1).sum()), 24).double(),
        "image_grid_thw": grid,
    }


def test_a_vision_language_model_with_several_images_or_none(device):
    sizes = {"hidden_size": 16, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    text = {"vocab_size": 32, "num_key_value_heads": 2, "rope_parameters": rope, **sizes}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 2}
    config = transformers.Qwen2VLConfig(
        text_config=text, vision_config=vision, image_token_id=IMAGE, vision_start_token_id=START
    )
    model = transformers.Qwen2VLForConditionalGeneration(config).double().to(tinydevice.DEVICE)
    small, large = (1, 4, 4), (1, 8, 6)
    batch = vision_language_batch([[small], [], [], [large, small], [large], [], [small] * 3, [large]])
    batches = [{name: field.to(tinydevice.DEVICE) for name, field in batch.items()}] * 2
    options, plain = {"loss": trainers.own_loss, "optimizer": torch.optim.SGD}, []
    needed = device.needed_by(lambda: plain.append(runs.train(model, batches, **options)))

    guarded = runs.train(model, batches, guard=runs.ONLY_SPLIT, limit=device.free(needed / 2), **options)

    assert guarded.guard.stats.ooms and guarded.guard.stats.exact
    guarded.assert_same_as(plain[0], **trainers.CLOSE)
