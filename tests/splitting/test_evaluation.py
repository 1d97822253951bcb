"""A value of a split evaluation batch is that of the whole batch, or the run knows that it is not."""

import pytest
import torch
import torch.nn.functional as F

from oomguard import Guard, OOMGuard, OutOfRemedies
from tests.integrations.modules import Tagger, loader, trainer_with
from tests.runs import EXACT, network, padded_batches, token_loss, warnings_in
from tests.splitting.models import contrastive
from tests.splitting.test_check import in_groups_of, scores
from tests.splitting.test_weighting import LOSSES, mask


def hits(model, batch):
    return (model(batch[0]).argmax(-1) == batch[1]).sum()


VALUES = {
    **{name: loss for name, loss in LOSSES.items() if name != "gradient penalty"},
    "perplexity": lambda m, b: token_loss(m, b).exp(),
    "accuracy": lambda m, b: hits(m, b) / mask(b).sum(),
    "hits": hits,
    "largest": lambda m, b: m(b[0]).max(),
    "item": lambda m, b: token_loss(m, b).item(),
    "python accuracy": lambda m, b: int(hits(m, b)) / int(mask(b).sum()),
    "python sum": lambda m, b: sum(scores(m, b).tolist()),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", VALUES)
def test_a_number_is_the_whole_batchs(name, mode):
    model, value = network(), VALUES[name]
    guard = Guard(model, micro_batch_size=4)

    for batch in padded_batches(3, 11):
        with mode():
            output = guard.run(lambda part: {"value": value(model, part)}, batch)
            torch.testing.assert_close(output["value"], value(model, batch), **EXACT)

    assert guard.stats.micro_batch_size is None and not guard.stats.caveats


@pytest.mark.any_device
def test_a_part_without_targets_adds_nothing(device):
    model, (batch,) = network(), padded_batches(1, 12)
    batch[1][:4] = -100

    output = Guard(model, micro_batch_size=4).run(lambda part: token_loss(model, part), batch)

    torch.testing.assert_close(output, token_loss(model, batch), **EXACT)


DEPENDENT = {
    "contrastive": contrastive,
    "similarities": lambda m, b: scores(m, b)[:, None] * scores(m, b),
    "softmax": lambda m, b: scores(m, b).softmax(0),
    "median": lambda m, b: m(b[0]).median(),
}


@pytest.mark.parametrize("name", DEPENDENT)
def test_a_value_that_depends_on_the_whole_batch_is_named_once(caplog, name):
    model = network()
    guard = Guard(model, micro_batch_size=4)

    for batch in padded_batches(20, 12):
        guard.run(lambda part: {"fine": model(part[0]), "other": DEPENDENT[name](model, part)}, batch)

    (warning,) = warnings_in(caplog)
    assert "`other`" in warning and "fine" not in warning and guard.stats.caveat_codes == ("split_differs",)


def test_a_number_that_could_not_be_checked_is_named(device):
    model, (batch,) = network(), padded_batches(1, 4)

    def step(part):
        torch.empty(2**50 * (len(part[0]) - 1))
        return {"loss": token_loss(model, part)}

    guard = Guard(model)
    guard.run(step, batch)

    assert guard.stats.caveat_codes == ("split_unchecked",)


def test_rows_in_pairs_are_cut_between_the_pairs(device):
    model, (batch,), loss = network(), padded_batches(1, 20), in_groups_of(2)

    def step(part):
        torch.empty(2**50 * (len(part[0]) > 6))
        return {"loss": loss(model, part)}

    torch.testing.assert_close(Guard(model).run(step, batch)["loss"], loss(model, batch), **EXACT)


def test_chosen_and_rejected_rows_are_never_cut_apart(device):
    model, (batch,) = network(), padded_batches(1, 16)

    def step(part):
        torch.empty(2**50 * (len(part[0]) > 8))
        chosen, rejected = scores(model, part).view(2, -1)
        return {"loss": F.softplus(100 * (rejected - chosen)).mean()}

    with pytest.raises(OutOfRemedies, match=r"order of the rows.*`split=`"):
        Guard(model, wait=0).run(step, batch)


def test_logged_values_are_the_whole_batchs_or_named(caplog):
    class Scoring(Tagger):
        def validation_step(self, batch, batch_idx):
            loss = token_loss(self.network, batch)
            self.log_dict({"val_loss": loss, "perplexity": loss.exp(), "item": loss.item()})
            self.log("hits", hits(self.network, batch).double())
            self.log("contrastive", contrastive(self.network, batch))

    module, batches = Scoring(), padded_batches(3, 12)

    (split,) = trainer_with(OOMGuard(micro_batch_size=4)).validate(module, loader(batches), verbose=False)
    (whole,) = trainer_with().validate(module, loader(batches), verbose=False)

    assert split.pop("contrastive") != whole.pop("contrastive") and split == pytest.approx(whole, rel=1e-6)
    (note,) = warnings_in(caplog)
    assert "the logged 'contrastive' is not the same" in note


def test_a_ratio_that_adds_up_by_chance_is_right_or_named():
    def recall(part):
        return {"recall": int((part == 1).sum()) / max(int((part >= 0).sum()), 1)}

    # Any four of the middle rows give 1 together, and their halves 1 or 0.
    batch, guard = torch.tensor([0] * 2 + [-1, -1, 1, 1] * 7 + [0] * 2), Guard(network(), micro_batch_size=4)

    output = guard.run(recall, batch)

    assert output == pytest.approx(recall(batch)) if guard.stats.exact else "recall" in guard.stats.caveats[0]


def test_counters_on_the_model_count_each_sample_once():
    model, (batch,) = network(), padded_batches(1, 12)
    model.rows, model.total = 0, 0.0

    def step(part):
        model.rows += len(part[0])
        model.total += float(scores(model, part).sum())
        return token_loss(model, part)

    Guard(model, micro_batch_size=4).run(step, batch)

    assert model.rows == 12 and model.total == pytest.approx(scores(model, batch).sum().item())
