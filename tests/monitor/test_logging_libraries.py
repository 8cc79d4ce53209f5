"""What the libraries that log training do in each step: copy their settings, and update metrics."""

import copy
import dataclasses
import functools

import pytest
import torch
from scenarios import X, as_in_eager
from torch import nn


@dataclasses.dataclass
class Scaler:
    function: functools.partial

    @property
    def __call__(self):
        return self.function


def test_a_deep_copy_of_a_partial_function():
    def scenario(wrap):
        state, seen = {"scaler": Scaler(functools.partial(torch.mul, other=2))}, []
        state["scaler"].function.tags = ["first"]

        def program(x):
            state["scaler"] = copy.deepcopy(state["scaler"])
            return state["scaler"](x)

        fast = wrap(program)
        for index in range(8):
            before = state["scaler"].function
            before.keywords["other"] = 2 + index // 6
            seen.append((fast(X), state["scaler"].function.tags is before.tags, before.tags))
        return seen

    as_in_eager(scenario, hits=3, backend="reference")


def test_an_entry_that_is_stored_twice_keeps_its_place():
    def scenario(wrap):
        entries = {}

        def program(x):
            entries["first"], entries["gone"], entries["second"] = x + 1, x + 2, x + 3
            entries["first"] = x + 4
            del entries["gone"]

        fast = wrap(program)
        return [(entries.clear(), fast(X), dict(entries)) for _ in range(3)]

    as_in_eager(scenario, hits=2, backend="reference")


@pytest.mark.filterwarnings("ignore")
def test_lightning_and_torchmetrics():
    import lightning
    import torchmetrics

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = nn.Linear(4, 3), []
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

        def training_step(self, batch, index):
            x, labels = batch
            loss = nn.functional.cross_entropy(scores := self.layer(x), labels)
            self.accuracy(scores, labels)
            self.log("loss", loss, on_epoch=True)
            self.log("accuracy", self.accuracy)
            return loss

        def on_train_batch_end(self, *_):
            self.seen.append(dict(self.trainer.callback_metrics))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def scenario(wrap):
        model, batches = Classifier(), [(torch.randn(6, 4), torch.arange(6) % 3) for _ in range(10)]
        model.training_step = wrap(model.training_step)
        quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", **dict.fromkeys(quiet, False))
        trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None))
        return model.seen, dict(trainer.callback_metrics), model.layer.weight

    as_in_eager(scenario, hits=10, backend="reference")
