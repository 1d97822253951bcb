"""Every private name of Lightning's that `integrations/lightning/internals` uses is still there."""

import ast
import inspect
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as L
import pytest
import pytorch_lightning
import torch
import torchmetrics

from oomguard.integrations.lightning import internals
from oomguard.integrations.lightning.internals import module_of
from tests import runs
from tests.integrations.modules import Steps, loader, trainer_with

# Each name, from one of the objects in `live_objects`. A function has its parameters' names.
CONTRACT = {
    "call._call_callbacks_load_state_dict": "trainer checkpoint",
    "call._call_callback_hooks": "trainer hook_name args monitoring_callbacks kwargs",
    "call._call_lightning_module_hook": "trainer hook_name args pl_module kwargs",
    "call._call_strategy_hook": "trainer hook_name args kwargs",
    "closure._backward_fn": None,
    "closure._step_fn": None,
    "closure._zero_grad_fn": None,
    "combined.flattened": None,
    "combined.limits": None,
    "combined.reset": "",
    "epoch._batches_that_stepped": None,
    "epoch._num_ready_batches_reached": "",
    "epoch._should_check_val_fx": "data_fetcher",
    "epoch.update_lr_schedulers": "interval update_plateau_schedulers",
    "epoch._results.update_metrics": "key value batch_size",
    "epoch.automatic_optimization._make_closure": "kwargs optimizer batch_idx",
    "epoch.automatic_optimization._skip_backward": None,
    "epoch.automatic_optimization.output_result_cls.from_training_step_output": None,
    "epoch.batch_progress.current.completed": None,
    "epoch.batch_progress.current.processed": None,
    "epoch.batch_progress.current.ready": None,
    "epoch.batch_progress.is_last_batch": None,
    "epoch.on_advance_end": "data_fetcher",
    "epoch.on_iteration_done": "",
    "epoch.on_run_start": "data_fetcher",
    "epoch.reset": "",
    "epoch.val_loop._combined_loader": None,
    "epoch.val_loop._on_evaluation_model_train": "",
    "epoch.val_loop.run": None,
    "epoch.val_loop.setup_data": "",
    "fit._data_fetcher.batches": None,
    "fit._data_fetcher.fetched": None,
    "fit._data_fetcher.setup": "combined_loader",
    "fit._last_train_dl_reload_epoch": None,
    "fit._resuming_from_checkpoint": None,
    "fit.epoch_progress.total.processed": None,
    "fit.epoch_progress.total.ready": None,
    "fit.epoch_progress.total.started": None,
    "fit.setup_data": "",
    "fit_module._select_data_fetcher": "trainer stage",
    "logged.cumulated_batch_size": None,
    "logged.has_reset": None,
    "logged.is_tensor": None,
    "logged.meta.on_epoch": None,
    "logged.meta.is_sum_reduction": None,
    "logged.meta.metric_attribute": None,
    "logged.meta.sync.should": None,
    "logged.value": None,
    "metric._forward_cache": None,
    "saver._should_remove_checkpoint": "trainer previous current",
    "torch_loader._iterator": None,
    "trainer._active_loop._combined_loader": None,
    "trainer._checkpoint_connector.dump_checkpoint": "weights_only",
    "trainer._logger_connector._callback_metrics": None,
    "trainer._logger_connector._logged_metrics": None,
    "trainer._logger_connector.log_metrics": "metrics step",
    "trainer._logger_connector.on_batch_end": "",
    "trainer._logger_connector.on_batch_start": "batch dataloader_idx",
    "trainer._results.log": None,
    "trainer._run_stage": "",
    "trainer.lightning_module._current_fx_name": None,
    "trainer.lightning_module._on_before_batch_transfer": "batch dataloader_idx",
    "trainer.precision_plugin._after_closure": "model optimizer",
}


def live_objects(trainer):
    fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
    return SimpleNamespace(
        trainer=trainer,
        fit=fit,
        epoch=epoch,
        call=module_of(trainer, "trainer.call"),
        fit_module=module_of(trainer, "loops.fit_loop"),
        closure=epoch.automatic_optimization._make_closure({}, trainer.optimizers[0], 0),
        combined=fit._combined_loader,
        logged=epoch._results["training_step.loss"],
        metric=torchmetrics.MeanMetric(),
        saver=module_of(trainer, "callbacks").ModelCheckpoint(),
        torch_loader=trainer.train_dataloader,
    )


def breaches(trainer):
    try:
        objects = live_objects(trainer)
        progress = trainer.fit_loop.state_dict()["epoch_loop.batch_progress"]
        assert progress.keys() == {"current", "total", "is_last_batch"}, (
            f"its progress is saved as {progress}"
        )
    except Exception as error:
        return [repr(error)]
    found = []
    for name, expected in CONTRACT.items():
        try:
            value = attrgetter(name)(objects)
        except AttributeError:
            found.append(f"{name} is gone")
            continue
        if expected is not None and (actual := " ".join(inspect.signature(value).parameters)) != expected:
            found.append(f"{name} takes ({actual}), and no longer ({expected})")
    return found


@pytest.mark.parametrize("namespace", [L, pytorch_lightning])
def test_lightning_has_not_changed(namespace):
    class Inspected(Steps, namespace.LightningModule):
        def on_train_batch_end(self, *_):
            self.breaches = breaches(self.trainer)

    module = Inspected()

    trainer_with(namespace=namespace).fit(module, loader(runs.padded_batches(1, 2)))

    assert not module.breaches, (
        f"{namespace.__name__} {namespace.__version__} (on torch {torch.__version__}) has changed private "
        "API that oomguard uses. Adapt oomguard/integrations/lightning/internals, and then this contract:\n"
        + "\n".join(module.breaches)
    )


def private_names(source):
    """Attributes with one underscore on anything but `self`, and such names given as strings."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            name = node.attr
        else:
            name = node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
        if name.isidentifier() and name.startswith("_") and not name.startswith("__"):
            yield name


def test_the_contract_lists_every_private_name_in_use():
    listed = {part for name in CONTRACT for part in name.split(".")}

    used = set(private_names(Path(internals.__file__).read_text()))

    assert used and used <= listed, f"Add these to CONTRACT: {sorted(used - listed)}"
