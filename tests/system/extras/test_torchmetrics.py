"""After `evaluate`, a torchmetrics object holds what it would in one plain process."""

import collections
import copy
import functools
import shutil
from pathlib import Path

import metric_zoo
import pytest
import torch
import torchmetrics as tm
from harness import scripts
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy, MulticlassConfusionMatrix

import lockstep

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DATA = metric_zoo.make_data()
CLASSES = metric_zoo.CLASSES


def plain(update, batch_size=32, data=DATA):
    for logits, labels in DataLoader(data, batch_size):
        update(logits, labels)


def results(zoo):
    return {name: metric.compute() for name, metric in metric_zoo.every(zoo).items()}


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    """Evaluates within the second step of a Run without a worker, after `before` in the first."""
    monkeypatch.chdir(tmp_path)

    def evaluate(update, model=None, before=lambda call: None, batch_size=32, data=DATA):
        model = model or nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run = lockstep.Run(model, optimizer, torch.ones(2, 1), global_batch=2, num_workers=0)

        def loss(batch):
            update(*batch)
            return lockstep.Loss(batch[0].mean(), predictions={"labels": batch[1]})

        def call():
            return run.evaluate(data, loss, batch_size=batch_size)

        for step in run.steps(lambda batch: model.weight.sum(), max_steps=2):
            optimizer.step()
            scores = before(call) if step.number == 1 else call()
        return scores

    return evaluate


@pytest.mark.parametrize("method", ["update", "forward"])
def test_every_kind_of_metric(evaluate, capfd, method):
    zoo, expected = metric_zoo.build(), metric_zoo.build()
    scores = evaluate(functools.partial(metric_zoo.update, zoo, method=method))
    plain(functools.partial(metric_zoo.update, expected, method=method))
    torch.testing.assert_close(results(zoo), results(expected))
    assert zoo["classes"]["accuracy"].update_count == 9
    assert list(scores.predictions) == ["labels"]
    assert "warning" not in capfd.readouterr().err


def test_same_bits_on_any_number_of_trainers_through_a_kill_and_a_join(tmp_path, cluster):
    body = """
        import warnings
        import metric_zoo

        warnings.simplefilter("ignore")
        zoo, held_out = metric_zoo.build(), metric_zoo.make_data()
        run = start(num_workers=0)

        def check(batch):
            metric_zoo.update(zoo, *batch)
            if os.environ["KILL"] and step.number == 2 and first_to("died"):
                die()
            return batch[0].mean()

        for step in run.steps(loss, max_steps=3):
            optimizer.step()
            for metric in metric_zoo.every(zoo).values():
                metric.reset()
            run.evaluate(held_out, check, batch_size=32)
            found = {name: metric.compute() for name, metric in metric_zoo.every(zoo).items()}
            torch.save(found, f"found-{step.number}-{os.getpid()}.pt")
        """
    expected = metric_zoo.build()
    plain(functools.partial(metric_zoo.update, expected))
    cluster.worker("a", 3)
    found = []
    for trainers, kill, files in [(1, "", 3), (3, "1", 8)]:
        folder = tmp_path / str(trainers)
        scripts.write_job(folder, body)
        shutil.copy(Path(metric_zoo.__file__), folder)
        events = scripts.run(folder, trainers, "train.py", cluster=cluster, env={"KILL": kill})
        assert events.finished["state"] == "succeeded"
        assert not [text for text in events.values("warning", "message") if "metric" in text]
        assert len(list(folder.glob("found-*"))) == files
        found += map(torch.load, folder.glob("found-*"))
    torch.testing.assert_close(found[0], results(expected))
    for other in found:
        torch.testing.assert_close(other, found[0], rtol=0, atol=0)


def test_collection_whose_groups_were_formed_before_and_are_used_after(evaluate):
    collection = metric_zoo.build()["classes"]["grouped"]
    collection.update(*DATA[:9])
    collection.reset()
    expected = copy.deepcopy(collection)
    evaluate(lambda *batch: collection.update(*batch))
    plain(expected.update)
    torch.testing.assert_close(collection.compute(), expected.compute())
    for metrics in (collection, expected):
        metrics.update(*DATA[:50])
    torch.testing.assert_close(collection.compute(), expected.compute())


def test_metrics_within_the_model_a_tracker_and_a_method(evaluate):
    class Model(nn.Linear):
        def __init__(self):
            super().__init__(1, 1)
            self.kept = MulticlassAccuracy(CLASSES)
            self.kept.persistent(True)
            self.history = tm.MetricTracker(MulticlassAccuracy(CLASSES, top_k=3))
            self.history.increment()
            self.by_parity = {0: tm.SumMetric(), 1: tm.SumMetric()}

        def validate(self, logits, labels):
            self.kept(logits, labels)
            self.history.update(logits, labels)
            self.by_parity[int(labels[0]) % 2].update(logits)

        def results(self):
            return [m.compute() for m in (self.kept, self.history, *self.by_parity.values())]

    model, expected = Model(), Model()
    evaluate(model.validate, model)
    plain(expected.validate)
    torch.testing.assert_close(model.results(), expected.results())


def test_loss_function_may_compute_and_reset_its_batchs_value(evaluate):
    def values_of(run):
        metric, values = MulticlassAccuracy(CLASSES), []

        def update(logits, labels):
            metric.reset()
            metric.update(logits, labels)
            values.append(metric.compute())
            values.append(MulticlassAccuracy(CLASSES, top_k=2)(logits, labels))

        run(update)
        return [*values, metric.compute()]

    torch.testing.assert_close(values_of(evaluate), values_of(plain))


def test_large_arguments_and_a_large_state_stay_within_the_limits(evaluate):
    """Either the 40 MB of logits or the 72 MB of the matrix would be too much for one batch."""
    labels = torch.randint(3000, (2, 3400))
    data = torch.utils.data.TensorDataset(torch.zeros(2), labels)

    def matrix_of(run):
        matrix = MulticlassConfusionMatrix(3000, validate_args=False)
        run(lambda _, y: matrix.update(torch.eye(3000)[y[0] // 2], y[0]), batch_size=1, data=data)
        return matrix.compute()

    assert torch.equal(matrix_of(evaluate), matrix_of(plain))


def test_metric_without_a_reset_accumulates_and_is_named(evaluate, capfd):
    total = tm.SumMetric()
    evaluate(lambda _, labels: total.update(labels), before=lambda call: call())
    assert total.compute() == 2 * DATA.tensors[1].sum()
    assert "`total` still holds updates" in capfd.readouterr().err


def test_metric_that_is_made_during_the_evaluation_is_warned_of(evaluate, capfd):
    by_label = collections.defaultdict(tm.MeanMetric)
    evaluate(lambda logits, labels: by_label[int(labels[0])].update(logits))
    assert "a MeanMetric that Lockstep could not find" in capfd.readouterr().err


def test_argument_that_cannot_be_sent_is_refused(evaluate):
    class Ordered(metric_zoo.Smoothed):
        def update(self, values, source):
            super().update(values)

    metric = Ordered()
    with pytest.raises(lockstep.Error, match="`metric` is updated with a PosixPath"):
        evaluate(lambda logits, _: metric.update(logits, Path("file")))
    assert metric.update_count == 0
