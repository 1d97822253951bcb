"""The check tests the cut that will be made, and only agreeing gradients earn "exact"."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

from oomguard import Guard, OutOfRemedies
from oomguard.operators import watching
from oomguard.split import observers
from oomguard.split.draws import Draws
from oomguard.split.observers import Repeatable
from oomguard.split.stand_ins import StandIns
from tests import runs
from tests.effort import slow_except
from tests.runs import (
    ONLY_SPLIT,
    CallLogger,
    failing_once,
    network,
    padded_batches,
    room_for,
    survive_one_oom,
    token_loss,
    train,
    warnings_in,
)
from tests.splitting.models import contrastive, converted, deep
from tests.tinydevice import DEVICE


def scores(model, batch):
    return model(batch[0]).mean((1, 2))


def in_groups_of(size):
    def loss(model, batch):
        anchor, *others = scores(model, batch).view(-1, size).unbind(1)
        return F.softplus(anchor - sum(others)).mean()

    return loss


def preference(model, batch):
    """As in DPO: all chosen rows, then all rejected, and a first loss of log 2 under any pairing."""
    own = scores(model, batch)
    chosen, rejected = (own - own.detach()).view(2, -1)
    return F.softplus(rejected - chosen).mean()


def hardest(model, batch):
    losses = scores(model, batch).square()
    return losses.topk(min(len(losses), 12)).values.mean()


def quantiles(model, batch):
    """As in DPO's "aot" loss. While model and reference rank the rows alike, any cut gives the same."""
    own = scores(model, batch)
    return F.softplus(own.sort(0).values - own.detach().mul(0.5).sort(0).values).mean()


def sorted_in_each_row(model, batch):
    return model(batch[0]).sort(-1).values[..., 0].mean()


@pytest.mark.parametrize(("loss", "verdict"), [(quantiles, "unchecked"), (sorted_in_each_row, "exact")])
def test_a_loss_that_sorts_its_samples_cannot_pass_by_chance(loss, verdict):
    guarded = train(network(), padded_batches(1, 16), loss=loss, guard={"micro_batch_size": 4})

    assert guarded.guard.stats.verdict == verdict


def recording(loss, sizes):
    return lambda model, batch: sizes.append(len(batch[0])) or loss(model, batch)


@pytest.mark.parametrize(("group", "size"), [(2, 4), (2, 2), (3, 6), (3, 3)])
def test_rows_in_groups_are_exact_in_a_cut_that_keeps_them(group, size):
    model, batches, loss = network(), padded_batches(2, 12), in_groups_of(group)

    guarded = train(model, batches, loss, guard={"micro_batch_size": size, "strict": "verified"})

    guarded.assert_same_as(train(model, batches, loss))
    assert guarded.guard.stats.micro_batch_size == size


@pytest.mark.parametrize("group", [2, 3])
def test_a_cut_that_the_step_rejects_is_not_made(device, group):
    model, batches, loss = network(), padded_batches(6, 30), in_groups_of(group)

    guarded = train(model, batches, loss, guard=ONLY_SPLIT, limit=room_for(12, model, batches[0], loss))

    guarded.assert_same_as(train(model, batches, loss))
    stats = guarded.guard.stats
    assert stats.ooms and stats.exact and stats.micro_batch_size % group == 0


def test_a_cut_that_parts_groups_silently_is_not_made_once_another_has_passed():
    def loss(model, batch):
        own = scores(model, batch)
        return torch.cat([(pair - pair.mean()).exp() for pair in own.split(2)]).mean()

    model, batches = network(), padded_batches(1, 8) + padded_batches(1, 12)
    limit = {"micro_batch_size": 4}

    guarded = train(model, batches, loss, guard=limit)

    guarded.assert_same_as(train(model, batches, loss))
    assert guarded.guard.stats.exact
    assert not train(model, padded_batches(1, 6), loss, guard=limit).guard.stats.exact


@pytest.mark.any_device
@pytest.mark.parametrize("pairs", slow_except([1, 2], [1, 2, 8]))
def test_chosen_and_rejected_rows_are_never_cut_apart(device, pairs):
    model, batches = deep(), padded_batches(2, 2 * pairs)

    guarded = train(model, batches, failing_once(device, preference), guard={})
    with pytest.raises(OutOfRemedies, match="`split=`"):
        train(
            model, batches, preference, guard=ONLY_SPLIT, limit=device.free(0.7 * needed(model, batches[0]))
        )

    guarded.assert_same_as(train(model, batches, preference))
    assert guarded.guard.stats.exact and guarded.guard.stats.remedies == ("checkpointing",)


def needed(model, batch):
    return runs.tinydevice.needed_by(lambda: preference(copy.deepcopy(model), batch).backward())


def test_the_way_out_for_such_rows_works(device):
    class Pairs:
        def size(self, batch):
            return len(batch[0]) // 2

        def cut(self, batch, start, stop):
            return tuple(field.unflatten(0, (2, -1))[:, start:stop].flatten(0, 1) for field in batch)

    model, batches = network(), padded_batches(2, 16)

    guard = survive_one_oom(model, batches, preference, guard={"split": Pairs()})

    assert guard.stats.exact and guard.stats.remedies == ("split",)


def test_the_cut_that_was_asked_for_is_made_with_a_caveat():
    guard = train(network(), padded_batches(1, 8), preference, guard={"micro_batch_size": 4}).guard

    assert guard.stats.verdict == "inexact" and "the loss differs by 0%" in guard.stats.caveats[0]


def test_a_step_that_takes_only_whole_batches_names_the_way_out():
    def loss(model, batch):
        return model(batch[0]).view(12, runs.POSITIONS, -1).square().mean((1, 2)) @ torch.ones(12).double()

    with pytest.raises(OutOfRemedies, match=r"raised an error \(RuntimeError.*`split=`"):
        train(network(), padded_batches(1, 12), loss, guard={"micro_batch_size": 5})


@pytest.mark.parametrize("whole_fits", [True, False])
def test_a_bad_sample_raises_its_own_error(device, whole_fits):
    model, (batch,) = network(), padded_batches(1, 32)
    limit = None if whole_fits else room_for(4, model, batch)
    batch[1][21, 0] = 99

    with pytest.raises(IndexError, match="out of bounds"):
        train(model, [batch], guard={"micro_batch_size": 4}, limit=limit)


def exiting(model, batch):
    if (value := token_loss(model, batch)).isnan():
        sys.exit(3)
    return value


def test_a_step_that_exits_on_the_whole_batch_too_exits_with_its_code():
    (batch,) = padded_batches(1, 32)
    batch[0][21] = torch.nan

    with pytest.raises(SystemExit, match="3"):
        train(network(), [batch], exiting, guard={"micro_batch_size": 4})


def test_an_exit_that_the_whole_batch_cannot_confirm_is_a_stop_with_a_checkpoint(device):
    model, batches = network(), padded_batches(2, 32)
    batches[1][1][:16] = -100

    with pytest.raises(OutOfRemedies, match=r"sys.exit\(3\)") as stop:
        train(model, batches, exiting, guard=ONLY_SPLIT, limit=room_for(4, model, batches[0]))

    assert stop.value.checkpoint is not None


def test_an_error_that_comes_only_once_is_not_swallowed():
    sizes = CallLogger()

    def loss(model, batch):
        if len(sizes) == 1:
            raise TimeoutError
        return token_loss(model, batch)

    with pytest.raises(TimeoutError):
        train(network(), padded_batches(1, 8), recording(loss, sizes), guard={"micro_batch_size": 4})


def test_mining_over_more_rows_than_two_parts_have_shows_in_the_terms():
    guard = train(network(), padded_batches(1, 16), hardest, guard={"micro_batch_size": 4}).guard

    assert guard.stats.verdict == "inexact"


def test_the_check_fits_two_parts_by_checkpointing_even_if_that_is_no_remedy(device):
    model, batches, sizes = deep(), padded_batches(2, 8), CallLogger()

    guarded = train(
        model, batches, recording(token_loss, sizes), guard=ONLY_SPLIT, limit=room_for(1, model, batches[0])
    )

    guarded.assert_same_as(train(model, batches))
    assert guarded.guard.stats.micro_batch_size == 1 and guarded.guard.stats.exact


def test_equal_losses_alone_do_not_earn_exact(device):
    def loss(model, batch):
        output = model(batch[0])
        if len(output) > 1:
            output.register_hook(lambda _: torch.empty(2**50))
        return output.square().mean()

    guard = train(network(), padded_batches(1, 4), loss, guard={"micro_batch_size": 1}).guard

    assert guard.stats.verdict == "unchecked" and "did not fit" in guard.stats.caveats[0]


@pytest.mark.parametrize("smallest", [2, 3])
def test_the_check_keeps_the_smallest_micro_batch(smallest):
    sizes, options = CallLogger(), {"micro_batch_size": 8, "min_micro_batch_size": smallest}

    guard = train(network(), padded_batches(1, 16), recording(token_loss, sizes), guard=options).guard

    assert min(sizes) >= smallest and guard.stats.exact


def test_the_check_stays_within_the_hosts_room(monkeypatch):
    model, batches, sizes = network(), padded_batches(1, 32), CallLogger()
    monkeypatch.setattr(observers, "host_room", lambda limit: 20_000)

    guard = train(model, batches, recording(token_loss, sizes), guard={"micro_batch_size": 4}).guard

    assert max(sizes) == 4 and guard.stats.exact


@pytest.mark.any_device
@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("strength", [0, 1e-3])
def test_the_check_runs_without_autocast_and_training_with_it(inside, strength):
    model, (batch,) = network().float(), converted(padded_batches(1, 8), torch.float32)
    guard, dtypes = Guard(model, micro_batch_size=4), CallLogger()

    def loss(part):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=inside or torch.is_autocast_enabled(DEVICE)):
            inputs = part[0] + strength * part[0].mean(0)
            dtypes.append(model(inputs).dtype)
            return token_loss(model, (inputs, part[1]))

    with torch.autocast(DEVICE, torch.bfloat16, enabled=not inside):
        guard.backward(loss, batch)

    assert torch.float32 in dtypes and dtypes[-2:] == [torch.bfloat16] * 2
    # With no strength the operators still mix the rows, which no agreement can vouch for.
    assert guard.stats.verdict == ("inexact" if strength else "unchecked")
    assert not torch.is_autocast_enabled(DEVICE)


def test_a_step_that_needs_its_autocast_is_checked_with_it():
    def loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return token_loss(model, batch)

    batches = converted(padded_batches(1, 8), torch.bfloat16)

    assert train(network().float(), batches, loss, guard={"micro_batch_size": 4}).guard.stats.exact


@pytest.mark.any_device
def test_tf32_is_off_during_the_check_alone():
    seen = CallLogger()

    def loss(model, batch):
        seen.append((torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32))
        return token_loss(model, batch)

    torch.set_float32_matmul_precision("high")
    try:
        train(network(), padded_batches(1, 8), loss, guard={"micro_batch_size": 4})
    finally:
        torch.set_float32_matmul_precision("highest")

    assert seen[1] == ("highest", False) and seen[0] == seen[-1] == ("high", True)


def test_a_relu_that_rounding_tips_is_no_alarm():
    class Brink(nn.Linear):
        def forward(self, inputs):
            """Its inputs are 0 but for rounding, which here depends on the number of rows."""
            hidden = super().forward(inputs)
            return F.relu(hidden - level + (2e-8 if len(inputs) == 8 else -2e-8) * first) + hidden

    model, inputs = Brink(4, 8), torch.randn(1, 4).repeat(8, 1)
    first = F.one_hot(torch.tensor(0), 8)
    level = F.linear(inputs[0], model.weight, model.bias).detach() - (1 - first)
    guard = Guard(model, micro_batch_size=4)

    guard.backward(lambda part: (model(part) + 1).square().mean(), inputs)

    assert guard.stats.verdict != "inexact"


def test_a_loss_that_changes_is_checked_at_once():
    model, (batch,) = network(), padded_batches(1, 12)
    guard = Guard(model, micro_batch_size=6, strict=True)

    with pytest.raises(OutOfRemedies, match="contrastive"):
        for loss in (token_loss, token_loss, contrastive):
            guard.backward(lambda part: loss(model, part), batch)  # noqa: B023

    assert guard.stats.exact  # The batches before were those of another loss.


def test_the_check_is_repeated_at_widening_gaps():
    model, (batch,) = network(), padded_batches(1, 4, positions=2)
    guard, checked = Guard(model, micro_batch_size=2), []

    for index in range(100):
        sizes = CallLogger()
        guard.backward(lambda part: recording(token_loss, sizes)(model, part), batch)  # noqa: B023
        checked += [index] * (len(sizes) > 2)

    assert checked == [0, 4, 21, 86]


def test_a_term_that_has_no_value_at_first_is_checked_once_it_has():
    def loss(model, batch):
        marked = (batch[1][:, 0] == -100).double()
        own = scores(model, batch)
        return token_loss(model, batch) + (marked * (own - own.mean().detach()).square()).sum()

    batches = padded_batches(2, 8)
    batches[1][1][::2, 0] = -100

    for count, verdict in ((1, "unchecked"), (2, "inexact")):
        guard = train(network(), batches[:count], loss, guard={"micro_batch_size": 4}).guard
        assert guard.stats.verdict == verdict


def test_batch_norm_that_the_step_never_runs_is_no_alarm(device):
    model, batches = nn.ModuleList([network(), nn.BatchNorm1d(3).double()]), padded_batches(2, 8)

    def loss(model, batch):
        return token_loss(model[0], batch)

    guard = survive_one_oom(model, batches, loss, guard={"strict": "verified"})

    assert guard.stats.remedies == ("split",)


def test_a_mask_that_is_cached_in_a_buffer_is_no_alarm():
    class Masking(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", None, persistent=False)

        def forward(self, x):
            if self.mask is None or self.mask.shape != x.shape:
                self.mask = torch.ones_like(x).tril()
            return x * self.mask

    model, batches = nn.Sequential(Masking(), network()), padded_batches(3, 7)

    guarded = train(model, batches, guard={"micro_batch_size": 4, "strict": "verified"})

    guarded.assert_same_as(train(model, batches))


class Fused(torch.autograd.Function):
    """As Liger's and cut-cross-entropy's losses, it divides where the graph cannot show it."""

    @staticmethod
    def forward(ctx, logits, labels, count):
        with torch.enable_grad():
            logits = logits.detach().requires_grad_()
            loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / count
            ctx.save_for_backward(*torch.autograd.grad(loss, logits))
        return loss.detach()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None, None


@pytest.mark.any_device
@pytest.mark.parametrize("shift", [0, 1])
def test_a_fused_loss_is_weighted_by_its_labels(shift):
    def loss(model, batch):
        labels = batch[1][:, shift:]
        return Fused.apply(model(batch[0])[:, shift:], labels, int((labels != -100).sum()))

    model, batches = network(), padded_batches(3, 12)
    batches[0][1].clamp_(min=0)  # Without padding, the first check cannot tell labels from rows.

    guarded = train(model, batches, loss, guard={"micro_batch_size": 4, "strict": "verified"})

    guarded.assert_same_as(train(model, batches, loss))


@pytest.mark.parametrize(
    ("count", "exact"), [(lambda kept: int(kept.sum()), True), (lambda kept: kept.numpy().sum(), False)]
)
def test_a_fused_loss_is_weighted_by_any_count_that_the_guard_can_see(count, exact):
    def loss(model, batch):
        return Fused.apply(model(batch[0]), batch[1], count(batch[1] > 1))

    model, batches = network(), padded_batches(2, 12)

    guarded = train(model, batches, loss, guard={"micro_batch_size": 4})

    assert guarded.guard.stats.exact == exact
    assert (guarded.losses == pytest.approx(train(model, batches, loss).losses)) == exact


def free_nats(model, batch):
    return token_loss(model, batch[:2]) + scores(model, batch).mean().clamp(min=batch[2])


@pytest.mark.any_device
def test_a_clamp_on_a_mean_is_exact_though_the_parts_fall_on_different_sides():
    model, (batch,) = network(), padded_batches(1, 8)
    mean = scores(model, batch).mean().item()
    batches, frozen = [(*batch, floor) for floor in (-10.0, mean - 1e-6, mean + 1e-6)], {"window": 3}

    guarded = train(model, batches, free_nats, guard={"micro_batch_size": 4, "strict": "verified"}, **frozen)

    guarded.assert_same_as(train(model, batches, free_nats, **frozen))


def hidden_denominator(model, batch):
    counted = (batch[1] != -100).flatten().float()
    return (token_loss(model, batch, reduction="none").float() * (counted / counted.mean())).mean()


def test_the_first_batch_with_padding_is_checked():
    batches = padded_batches(2, 8)
    batches[0][1].clamp_(min=0)

    model = network()

    guarded = train(model, batches, hidden_denominator, guard={"micro_batch_size": 4, "strict": True})

    guarded.assert_same_as(train(model, batches, hidden_denominator), rtol=0, atol=1e-5)
    # Without padding, the mask's mean cannot be told from any other statistic of the batch.
    assert guarded.guard.stats.caveat_codes == ("split_unchecked",)
    assert "a statistic of the batch" in guarded.guard.stats.caveats[0]


def test_a_mask_that_is_divided_by_its_mean_is_verified_once_the_labels_show_the_count():
    model, batches, options = network(), padded_batches(2, 8), {"micro_batch_size": 4, "strict": "verified"}

    guarded = train(model, batches, hidden_denominator, guard=options)

    guarded.assert_same_as(train(model, batches, hidden_denominator), rtol=0, atol=1e-5)


def test_half_precision_does_not_hide_a_wrong_weight():
    (batch,) = converted(padded_batches(1, 8), torch.bfloat16)
    batch[1][:] = batch[1][0].clamp(min=0)
    batch[1][::4, 2:] = -100  # The real parts happen to have the same number of targets.

    guard = train(network().bfloat16(), [batch], hidden_denominator, guard={"micro_batch_size": 4}).guard

    assert not guard.stats.exact


def test_a_policy_loss_of_zero_is_no_alarm():
    def loss(model, batch):
        own = scores(model, batch)
        return -((own - own.detach()).exp() * batch[2]).mean()

    advantages = torch.randn(8)
    model, batch = (
        network().float(),
        (*converted(padded_batches(1, 8), torch.float32)[0], advantages - advantages.mean()),
    )

    assert train(model, [batch], loss, guard={"micro_batch_size": 4}).guard.stats.exact


@pytest.mark.parametrize("error", [FloatingPointError, SystemExit])
def test_a_part_without_targets_that_the_step_rejects_is_avoided(device, error):
    def loss(model, batch):
        if (value := token_loss(model, batch)).isnan():
            raise error
        return value

    model, batches = network(), padded_batches(1, 12)
    batches[0][1][6:] = -100

    guard = survive_one_oom(model, batches, loss)

    assert guard.stats.remedies == ("checkpointing",)


@pytest.mark.parametrize("remedies", [[], ["split"]])
def test_a_step_that_moves_the_learning_rate_does_so_once(device, remedies):
    def loss(model, batch):
        group["lr"] /= 2
        return token_loss(model, batch)

    model, (batch,) = network(), padded_batches(1, 8)
    optimizer, failing = torch.optim.SGD(model.parameters(), lr=0.1), failing_once(device, loss)
    guard, (group,) = Guard(model, optimizer, remedies=remedies), optimizer.param_groups

    guard.backward(lambda part: failing(model, part), batch)

    assert guard.stats.ooms == 1 and guard.stats.exact and group["lr"] == 0.05


def test_a_term_that_only_a_later_micro_batch_has_is_checked_under_a_given_weighting():
    def loss(model, batch):
        x, is_special = batch
        scores = model(x).mean((1, 2))
        return scores.square().mean() + scores.var() if is_special.any() else scores.square().mean()

    batches = [(x, torch.zeros(8, dtype=torch.bool)) for x, *_ in padded_batches(2, 8)]
    batches[1][1][-1] = True

    guarded = train(network(), batches, loss, guard={"micro_batch_size": 4, "weighting": "samples"})

    assert guarded.guard.stats.verdict == "inexact"


def test_a_step_that_skips_only_some_micro_batches():
    def loss(part):
        return token_loss(model, part) if (part[1] != -100).any() else None

    model, (batch,) = network(), padded_batches(1, 8)
    batch[1][:4] = -100
    guard = Guard(model, micro_batch_size=4)

    assert guard.backward(loss, batch).isfinite() and guard.stats.caveat_codes == ("split_differs",)


def test_a_batch_that_only_a_wrong_split_would_fit_may_be_skipped(device):
    model, (batch,) = network(), padded_batches(1, 32)
    guard = Guard(model, on_failure="skip", wait=0, **ONLY_SPLIT)

    with room_for(10, model, batch, contrastive):
        assert guard.backward(lambda part: contrastive(model, part), batch) is None

    assert guard.stats.caveat_codes == ("training_skipped",) and model[0].weight.grad is None


def attended(batch):
    """FlexAttention has no backward pass on a CPU, so it comes before the weights."""
    heads = batch[0][:, None]
    return flex_attention(heads, heads, heads)[:, 0], batch[1]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_step_with_flex_attention_is_counted_and_checked():
    def two_terms(model, batch):
        return token_loss(model, attended(batch)) + model(batch[0]).square().mean()

    def contrastive(model, batch):
        features = model(attended(batch)[0]).mean(1)
        return F.cross_entropy(20 * features @ features.T, torch.arange(len(features)))

    model, batches, options = network(), padded_batches(2, 12), {"micro_batch_size": 6}

    guarded = train(model, batches, two_terms, guard=options)

    guarded.assert_same_as(train(model, batches, two_terms))
    assert "Result: exact." in guarded.guard.report()
    assert not train(model, batches, contrastive, guard=options).guard.stats.exact


def test_flex_attention_is_called_uncompiled_only_if_the_user_has_left_it_so(monkeypatch):
    monkeypatch.setattr("torch.nn.attention.flex_attention._WARNINGS_SHOWN", set())
    model, batches = network(), padded_batches(1, 12)
    compiled = torch.compile(attended, backend="eager")

    guarded = train(
        model, batches, lambda model, batch: token_loss(model, compiled(batch)), guard={"micro_batch_size": 6}
    )

    assert guarded.guard.stats.exact
    with pytest.warns(UserWarning, match="flex_attention called without"):
        attended(batches[0])


def test_the_check_leaves_cudnns_dropout_state_alone_and_zeroes_its_layers_dropout():
    seen = []

    def init_dropout_state(dropout, train, seed, **options):
        seen.append(dropout)
        return torch.empty(1, dtype=torch.uint8)

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        watching(Repeatable(draws := StandIns(Draws()), torch.device("cpu"))),
    ):
        library.impl("_cudnn_init_dropout_state", init_dropout_state, "CPU")
        torch.ops.aten._cudnn_init_dropout_state(0.2, True, 1, dtype=torch.uint8, device="cpu")

    assert seen == [0.2] and not draws.still_random


def test_a_check_that_the_step_rejects_is_a_warning_that_quotes_the_error(caplog):
    def only_six(model, batch):
        assert len(batch[0]) == 6, "six rows, please"
        return token_loss(model, batch)

    train(network(), padded_batches(2, 12), only_six, guard={"micro_batch_size": 6})

    (warning,) = warnings_in(caplog)
    assert "could not check" in warning and "AssertionError: six rows, please" in warning
