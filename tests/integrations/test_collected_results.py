"""What evaluation collects from batch to batch leaves the device when it must."""

import pickle

import lightning.pytorch as L
import numpy
import pytest
import torch
import torchmetrics

import oomguard
from tests import runs, tinydevice
from tests.distributed.workers import process_group
from tests.integrations import modules, trainers

MIB = 2**20


class Limit(L.Callback):
    """Sets the limit after the first batch, since Lightning frees cuBLAS's workspaces when a run begins."""

    def __init__(self, room):
        self.room = room

    def on_validation_batch_end(self, trainer, pl_module, outputs, batch, batch_idx, *_):
        if batch_idx == 0:
            tinydevice.set_capacity(tinydevice.live() + self.room)

    on_predict_batch_end = on_validation_batch_end


@pytest.mark.emulated
@pytest.mark.any_device(default_device=False)
@pytest.mark.parametrize("concatenates", [True, False])
def test_the_trainers_logits_move_to_the_host(device, tmp_path, concatenates):
    model = trainers.masked()
    data = trainers.samples(model, 1024)  # Their logits take 6 MiB.
    options = {"eval_do_concat_batches": concatenates, "per_device_eval_batch_size": 32}
    plain = trainers.trainer_for(model, None, tmp_path, **options).predict(data)
    trainer = trainers.trainer_for(model, None, tmp_path, **options)
    guard = oomguard.guard_trainer(trainer)

    with device.free(4 * MIB):
        guarded = trainer.predict(data)

    assert guard.stats.ooms and guard.stats.exact
    numpy.testing.assert_allclose(guarded.predictions, plain.predictions, rtol=0, atol=1e-9)
    numpy.testing.assert_array_equal(guarded.label_ids, plain.label_ids)
    assert guarded.metrics["test_loss"] == pytest.approx(plain.metrics["test_loss"])


@pytest.mark.cuda
@pytest.mark.emulated
def test_lightnings_predictions_do_not_pile_up_on_the_device(device):
    class Predicts(modules.Tagger):
        def predict_step(self, batch, batch_idx):
            return self.network(batch[0]).repeat(1, 1, 8)

    module, batches = Predicts(), runs.padded_batches(16, 128)  # The predictions take 25 MiB.
    plain = modules.trainer_with().predict(module, modules.loader(batches))
    guard = oomguard.OOMGuard()

    guarded = modules.trainer_with(guard, Limit(4 * MIB)).predict(module, modules.loader(batches))

    torch.testing.assert_close(guarded, plain, **runs.EXACT)


class Ranks(modules.Tagger):
    """The collection's metrics share list states, of about 100 KiB for each batch."""

    def __init__(self, in_forward):
        super().__init__()
        metrics = [torchmetrics.AUROC("binary"), torchmetrics.AveragePrecision("binary")]
        self.metrics, self.in_forward = torchmetrics.MetricCollection(metrics), in_forward

    def validation_step(self, batch, batch_idx):
        scores, wanted = self.network(batch[0]).sigmoid(), (batch[0][..., :5] > 0).long()
        (self.metrics if self.in_forward else self.metrics.update)(scores, wanted)
        self.log_dict(self.metrics)


@pytest.mark.cuda
@pytest.mark.emulated
@pytest.mark.parametrize("in_forward", [False, True])
@pytest.mark.parametrize("count", [12, 48], ids=["compute", "states"])
def test_metrics_move_to_the_host(device, caplog, count, in_forward):
    module, batches = Ranks(in_forward), runs.padded_batches(count, 32)
    plain = modules.trainer_with().validate(module, modules.loader(batches), verbose=False)
    guard = oomguard.OOMGuard()

    guarded = modules.trainer_with(guard, Limit(3 * MIB)).validate(
        module, modules.loader(batches), verbose=False
    )

    assert guard.stats.ooms and "CPU memory" in " ".join(runs.warnings_in(caplog))
    assert guarded[0] == pytest.approx(plain[0], abs=1e-6)
    assert isinstance(pickle.loads(pickle.dumps(module)).metrics["BinaryAUROC"], torchmetrics.Metric)


def spearman(seed, room=None):
    generator, device = torch.Generator().manual_seed(seed), tinydevice.DEVICE
    model = torch.nn.Module()
    model.metric = torchmetrics.SpearmanCorrCoef()
    guard = oomguard.Guard(model.to(device))
    for _ in range(8):
        x, noise = torch.randn(2, 2**14, generator=generator).to(device)
        guard.run(lambda batch: model.metric.update(*batch), (x, x + noise))
    with tinydevice.free(room or 2**30):
        return model.metric.compute(), guard.stats.ooms


@pytest.mark.cuda
@pytest.mark.emulated
@pytest.mark.filterwarnings("ignore:Metric `SpearmanCorrcoef` will save")
def test_a_value_computed_on_the_host_comes_back(device):
    value, ooms = spearman(0, room=MIB)

    assert ooms == 1 and value.is_cuda
    torch.testing.assert_close(value, spearman(0)[0])


class Scored(torchmetrics.Metric):
    """Its `compute` runs a network, and leaves a second result in an attribute."""

    def __init__(self):
        super().__init__()
        self.add_state("rows", [], "cat")
        self.network = torch.nn.Linear(1, 4)

    def update(self, rows):
        self.rows.append(rows)

    def compute(self):
        scores = self.network(torch.cat(self.rows))
        self.largest = scores.max()
        return scores.mean()


@pytest.mark.cuda
@pytest.mark.emulated
def test_a_compute_on_the_host_has_its_network_and_keeps_its_attributes(device):
    metric, plain = Scored().cuda(), Scored().cuda()
    plain.load_state_dict(metric.state_dict())
    guard = oomguard.Guard(torch.nn.ModuleList([metric]))
    for rows in torch.randn(8, 2**16, 1).cuda():
        guard.run(lambda batch: metric.update(batch), rows)
        plain.update(rows)

    with device.free(MIB):
        value = metric.compute()

    assert guard.stats.ooms and metric.network.weight.is_cuda
    torch.testing.assert_close((value, metric.largest), (plain.compute(), plain.largest))


def spearman_on_a_rank(rooms):
    with process_group() as rank:
        value, ooms = spearman(rank, rooms[rank])
    return value.item(), value.device.type, ooms


@pytest.mark.cuda
@pytest.mark.emulated
@pytest.mark.parametrize("room", [MIB // 4, 3 * MIB, 6 * MIB])
def test_a_rank_that_computes_on_the_host_is_still_synced(on_ranks, room):
    (plain, _, _), _ = on_ranks(spearman_on_a_rank, [None, None])

    results = on_ranks(spearman_on_a_rank, [None, room])

    assert results == [(pytest.approx(plain), "cuda", 0), (pytest.approx(plain), "cuda", 1)]
