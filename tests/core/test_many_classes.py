import pytest
import torch
import torch.nn.functional as F

from icon_core import objectives
from icon_core.methods.icon.head_weights import HeadWeights, Prior
from icon_pipeline import IconClassifier
from samples import blobs


def test_sampled_rivals_stand_for_all_classes():
    torch.manual_seed(0)
    logits, labels = torch.randn(64, 5000), torch.randint(5000, (64,))
    rivals, places, log_counts = objectives.sampled_rivals(labels, 5000)
    assert torch.equal(rivals[places], labels) and len(rivals.unique()) == len(rivals) < 600
    sampled = F.cross_entropy(logits[:, rivals] + log_counts, places)
    assert abs(sampled - F.cross_entropy(logits, labels)) < 0.03


@pytest.mark.parametrize("method", ["icon", "icon-paper"])
def test_the_network_learns_as_well_from_sampled_classes(monkeypatch, method):
    data = blobs(classes=120, train=30, test=10, dimensions=24, noise=0.8)

    def accuracy_of_the_network():
        model = IconClassifier(method, settings={"batch_size": 32}).fit(data["train/features"], data["train/labels"])
        learner = model._model.learner
        logits = learner.network(learner.input_map(torch.tensor(data["test/features"]).float()))
        return (model.classes_[logits.argmax(1)] == data["test/labels"]).mean()

    with_all = accuracy_of_the_network()
    monkeypatch.setattr(objectives, "CLASSES_A_STEP", 32)
    assert accuracy_of_the_network() > with_all - 0.03 > 0.7


def test_a_score_keeps_its_weight_where_the_true_class_is_seldom_among_its_best():
    torch.manual_seed(0)
    scores = 1.5 * torch.randn(1000, 3000)
    weights = HeadWeights({"score": Prior(0.5, 1)})
    weights.deposit({"score": scores}, torch.multinomial(scores.softmax(1), 1)[:, 0])
    weights.refit()
    assert weights.weights["score"] == pytest.approx(1, abs=0.2)
