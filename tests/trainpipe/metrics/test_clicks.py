import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from trainpipe.metrics import ClickMetrics
from trainpipe.testing import run_ranks


def sample(rows=4000, groups=60, spread=1.5, center=-1.0):
    draw = torch.Generator().manual_seed(0)
    noise = torch.randn(rows, generator=draw, dtype=torch.float64)
    labels = (torch.rand(rows, generator=draw) < (noise - 1).sigmoid()).float()
    weights = torch.rand(rows, generator=draw, dtype=torch.float64) * (torch.arange(rows) % 9 > 0)
    return center + spread * noise, labels, weights, torch.randint(groups, (rows,), generator=draw) - 5


def measure(*columns, pieces=7, **options):
    metrics = ClickMetrics(**options)
    for part in zip(*(column.tensor_split(pieces) for column in columns), strict=True):
        metrics.update(*part)
    return metrics.compute()


def reference(logits, labels, weights, groups):
    scores, labels, weights = logits.sigmoid().numpy(), labels.numpy(), weights.numpy()
    rate = np.average(labels, weights=weights)
    loss = log_loss(labels, scores, sample_weight=weights)
    masks = [(groups == group).numpy() & (weights > 0) for group in groups.unique()]
    masks = [mask for mask in masks if len(set(labels[mask])) == 2]
    within = [roc_auc_score(labels[mask], scores[mask], sample_weight=weights[mask]) for mask in masks]
    return {
        "rows": len(labels),
        "auc": roc_auc_score(labels, scores, sample_weight=weights),
        "logloss": loss,
        "normalized_entropy": loss / log_loss(labels, np.full(len(labels), rate), sample_weight=weights),
        "calibration": np.average(scores, weights=weights) / rate,
        "grouped_auc": np.average(within, weights=[weights[mask].sum() for mask in masks]),
    }


def assert_matches(results, expected):
    assert {name: results[name] for name in expected} == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_against_scikit_learn(weighted, tied):
    logits, labels, weights, groups = sample()
    columns = (logits.round() if tied else logits, labels, weights if weighted else weights * 0 + 1, groups)
    assert_matches(measure(*columns), reference(*columns))


@pytest.mark.parametrize(("spread", "center"), [(0.02, -9.0), (40.0, 0.0)])
def test_auc_of_crowded_and_of_extreme_scores(spread, center):
    logits, labels, _, _ = sample(spread=spread, center=center)
    assert measure(logits, labels)["auc"] == pytest.approx(roc_auc_score(labels, logits), abs=2e-5)


def test_the_calibration_curve_has_a_point_a_decile():
    logits, labels, _, _ = sample()
    order = logits.argsort().view(10, -1)
    expected = torch.stack([logits.sigmoid()[order].mean(1), labels[order].mean(1)], dim=1)
    assert np.allclose(measure(logits, labels)["calibration_curve"], expected, atol=3e-3)


@pytest.mark.parametrize("weighted", [False, True])
def test_the_intervals_cover_the_truth_19_times_in_20(weighted):
    """Scores are N(0, 1) for negatives and N(1, 1) for positives, so the true AUC is known."""
    draw, metrics, covered = torch.Generator().manual_seed(0), ClickMetrics(), []

    def rows(count):
        labels = (torch.rand(count, generator=draw) < 0.3).float()
        weights = torch.rand(count, generator=draw) * 2 if weighted else None
        return torch.randn(count, generator=draw) + labels - 1, labels, weights

    logits, labels, _ = rows(10**6)
    truth = {
        "auc": 0.76025,
        "logloss": float(torch.nn.functional.binary_cross_entropy_with_logits(logits, labels)),
    }
    for _ in range(200):
        metrics.reset()
        metrics.update(*rows(400))
        found = metrics.compute()
        covered.append(
            [found[f"{key}_interval"][0] < truth[key] < found[f"{key}_interval"][1] for key in truth]
        )
    assert np.mean(covered, axis=0) == pytest.approx(0.95, abs=0.035)


def test_a_perfect_score_on_few_rows_is_not_certain_and_a_constant_is_scored():
    labels = torch.tensor([0.0] * 15 + [1.0] * 5)
    perfect, constant = measure(labels * 4 - 2, labels), measure(torch.full((20,), 0.25).logit(), labels)
    assert perfect["auc_interval"] == pytest.approx([0.5655, 1.0], abs=1e-3) and perfect["positives"] == 5
    assert constant["constant_logloss"] == pytest.approx(constant["logloss"])


def uneven_share(rank):
    rows = [slice(0, 3700), slice(0, 0), slice(3700, None)][rank]
    metrics = ClickMetrics()
    if rank != 1:
        metrics.update(*(column[rows] for column in sample()))
    results = metrics.compute()
    if rank == 2:
        metrics.update(torch.tensor([torch.nan]), torch.ones(1))
    with pytest.raises(ValueError, match="not finite"):
        metrics.compute()
    return results


def test_uneven_ranks_agree_on_results_and_on_errors():
    first, *others = run_ranks(uneven_share, 3)
    assert others == [first, first]
    assert_matches(first, reference(*sample()))


@pytest.mark.parametrize("groups", [3, 2000])
def test_grouped_auc_stays_within_its_limit(groups):
    columns = sample(60_000, groups)
    metrics = ClickMetrics(group_limit=8000)
    for part in zip(*(column.split(1000) for column in columns), strict=True):
        metrics.update(*part)
        assert metrics._grouped._entries <= 8000
    results = metrics.compute()
    assert (results["share_of_groups"] == 1) == (groups == 3)
    assert results["grouped_auc"] == pytest.approx(measure(*columns)["grouped_auc"], abs=0.02)


def test_one_class_and_no_rows_are_reported_as_such():
    results = measure(torch.zeros(5), torch.ones(5))
    assert (results["auc"], results["normalized_entropy"]) == (None, None)
    assert (results["logloss"], results["note"]) == (
        pytest.approx(np.log(2)),
        "only one class: every label is 1",
    )
    assert ClickMetrics().compute()["note"] == "no rows"


@pytest.mark.parametrize(
    ("columns", "message"),
    [(([0.0], [2.0]), "0 or 1"), (([0.0], [1.0], [-1.0]), "not negative"), (([0.0, 1.0], [1.0]), "sizes")],
)
def test_bad_input(columns, message):
    with pytest.raises(ValueError, match=message):
        measure(*map(torch.tensor, columns), pieces=1)
