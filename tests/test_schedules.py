"""Rates and phases, the weight average, and where the centres start."""

import shutil

import numpy as np
import pytest
import simplejpeg
import torch
import torch.nn.functional as F
from support import assert_same_run, damage_image, metrics, mixture, read_jpegs, run_cases, saved_tensors
from test_equivalence import TINY_GROUP

from facedist.checkpoint.store import checkpoint_path, find_checkpoint, list_checkpoints
from facedist.config.loader import load_config
from facedist.errors import ConfigError
from facedist.heads.centers import initial_centers
from facedist.inference.model import load_model
from facedist.results import read_results, results_path
from facedist.shards.reader import ShardSet
from facedist.training import class_means
from facedist.training.schedule import Schedule

PHASES = "[{epochs: 2}, {steps: 40, backbone: 0.5, centers: 0.2, final_fraction: 0.1}, {backbone: 0.01, centers: 0.03}]"


def schedule(settings, *more, total=104):
    rates = ["optimizer.lr=1", "head.optimizer.lr=10"]
    return Schedule(load_config("tiny", ["data.shards=x", *rates, f"schedule={settings}", *more]), total, 10)


@pytest.mark.parametrize(
    ("decay", "factors"),
    [
        ("decay: cosine", {29: 0.2 + 0.4 * (1 + 0.5**0.5), 54: 0.6}),
        ("decay: polynomial", {29: 0.8, 54: 0.6}),
        ("decay: polynomial, power: 2", {29: 0.65, 54: 0.4}),
    ],
)
def test_both_rates_warm_up_and_then_decay(decay, factors):
    for step, factor in ({0: 0.25, 3: 1, 4: 1, 104: 0.2} | factors).items():
        rates = schedule(f"{{warmup_steps: 4, final_fraction: 0.2, {decay}}}").rates_at(step)
        assert rates == pytest.approx((factor, 10 * factor, 1))


def test_the_margin_grows_from_nothing():
    assert [schedule("{margin_warmup_steps: 4}").rates_at(step).margin for step in (0, 1, 4, 9)] == [0, 0.25, 1, 1]


def test_each_phase_has_its_own_rates_and_cosine():
    phased = schedule(f"{{phases: {PHASES}}}", total=100)
    expected = {0: (1, 10), 10: (0.5, 5), 20: (0.5, 2), 40: (0.275, 1.1), 60: (0.01, 0.3), 80: (0.005, 0.15)}
    for step, rates in expected.items():
        assert phased.rates_at(step)[:2] == pytest.approx(rates)
    assert schedule(f"{{phases: {PHASES}}}", total=30).rates_at(29) == phased.rates_at(29)


def test_a_plateau_starts_the_last_phase_and_stretches_it():
    phased = schedule(f"{{phases: {PHASES}, patience: 2}}", "evaluation.pairs=x", total=100)
    assert phased.rates_at(39, plateau=40) == phased.rates_at(39)
    assert phased.rates_at(40, plateau=40)[:2] == pytest.approx((0.01, 0.3))
    assert phased.rates_at(70, plateau=40)[:2] == pytest.approx((0.005, 0.15))
    assert [step for step in range(0, 101, 10) if phased.awaits_plateau(step)] == [30, 40, 50]
    assert not schedule(f"{{phases: {PHASES}, patience: 2}}", "evaluation.pairs=x", total=40).awaits_plateau(40)


@pytest.mark.parametrize(
    ("accuracies", "expected"),
    [
        ([0.5, 0.5, 0.6, 0.7, 0.8], False),
        ([0.5, 0.5, 0.7, 0.6, 0.7], True),
        ([0.5, 0.5, 0.7, 0.8, 0.7], False),
        ([0.9, 0.9, 0.6, 0.7, 0.8], False),  # the phase before does not count
        ([0.5, 0.5, 0.7, 0.6], False),  # this step has no score
    ],
)
def test_a_plateau_is_some_evaluations_without_a_better_score(accuracies, expected):
    scores = [{"step": 10 * n, "eval/accuracy": value, "eval/auc": 0.9} for n, value in enumerate(accuracies)]
    assert schedule(f"{{phases: {PHASES}, patience: 2}}", "evaluation.pairs=x").has_plateaued(40, scores) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("{power: 2}", "power has no effect with decay cosine"),
        ("{phases: [{}, {}]}", "needs either epochs or steps"),
        ("{phases: [{epochs: 1, steps: 1}, {}]}", "needs either epochs or steps"),
        ("{phases: [{epochs: 1}]}", "lasts until the run ends"),
        ("{phases: [{epoch: 1}, {}]}", "epoch is not a setting"),
        ("{patience: 1}", "two phases"),
        (f"{{phases: {PHASES}, patience: 1}}", "set evaluation.pairs"),
    ],
)
def test_a_schedule_that_makes_no_sense_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        schedule(settings)


@pytest.fixture(scope="module")
def settings(faces, shards):
    """The middle phase stands still, so its scores are equal and the last begins at step 6."""
    return [
        "tiny",
        f"data.shards={shards}",
        "model={backbone: 'timm:vit_tiny_patch16_224', args: {depth: 2, embed_dim: 24}, input_size: 32, neck: linear}",
        "global_batch_size=12",
        "max_steps=10",
        "log_every=1",
        "checkpoint={keep: 20, every_steps: 1}",
        "schedule={phases: [{steps: 2}, {steps: 100, backbone: 0}, {backbone: 0.5}], patience: 2}",
        "schedule.margin_warmup_steps=8",
        "optimizer.layer_decay=0.7",
        f"evaluation.pairs={faces / 'pairs.txt'}",
        "evaluation.every_steps=2",
    ]


AVERAGED = ["optimizer.ema_decay=0.3", "schedule.patience=null", "schedule.phases=[]", "model.neck=linear_bn"]
UNSCORED = [*AVERAGED[1:], "evaluation.pairs=null"]
KINDS = {"plateau": [], "averaged": AVERAGED, "plain": UNSCORED, "tiny": [*UNSCORED, *TINY_GROUP, "model.neck=linear"]}
CUTS = [("plateau", 4), ("plateau", 6), ("plateau", 7), ("averaged", 5), ("tiny", 8)]
LONGER = "schedule.phases=[{steps: 8}, {steps: 100, backbone: 0.25}, {backbone: 0.5}]"


@pytest.fixture(scope="module")
def two_sets(shards, maad_shards, tmp_path_factory):
    """Part of each of two sets. Of its first two images, class 3 has one damaged and class 20 both."""
    damaged = shutil.copytree(shards, tmp_path_factory.mktemp("damaged") / "shards")
    sets = ShardSet(damaged)
    subset = mixture(str(damaged), max_identities=30).subsets[0]
    stored = subset.stored(np.arange(subset.num_samples))
    for label, count in ((3, 1), (20, 2)):
        for sample in stored[subset.labels(stored) == label][:count]:
            damage_image(sets, sample)
    return [str(damaged), str(maad_shards)]


@pytest.fixture(scope="module")
def runs(settings, two_sets, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    cases = {kind: [*settings, *more] for kind, more in KINDS.items()}
    cases |= {f"{kind}-{step}": [str(checkpoint_path(root / kind, step))] for kind, step in CUTS}
    cases["changed"] = [str(checkpoint_path(root / "plateau", 7)), LONGER]
    cases["means"] = [*settings, *UNSCORED, f"init_from={root / 'plain'}", "max_steps=1", "head.optimizer.lr=0"]
    cases["means"] += [f"data.shards=[{', '.join(two_sets)}]", "data.max_identities=30"]
    run_cases(3, "runs", {name: [*case, f"run_dir={root / name}"] for name, case in cases.items()}, root)
    return root


def test_a_run_enters_its_last_phase_on_a_plateau(runs):
    rates = [row["lr_backbone"] for row in metrics(runs / "plateau")]
    assert rates[2:9:2] == pytest.approx([0, 0, 1.5e-3, 0.75e-3])
    assert find_checkpoint(runs / "plateau")[1].plateau == 6


def test_a_plateau_is_forgotten_when_a_new_schedule_puts_it_in_an_earlier_phase(runs):
    assert metrics(runs / "changed")[8]["lr_backbone"] == pytest.approx(0.25 * 3e-3)
    assert find_checkpoint(runs / "changed")[1].plateau is None


@pytest.mark.parametrize(("kind", "step"), CUTS)
def test_a_resumed_run_is_the_unbroken_one(runs, kind, step):
    assert_same_run(runs / f"{kind}-{step}", runs / kind)


def test_the_average_follows_the_weights_and_leaves_training_alone(runs):
    saved = {kind: list(map(saved_tensors, list_checkpoints(runs / kind))) for kind in ("averaged", "plain")}
    for name in ("projection.weight", "norm.running_var", "backbone.network.blocks.0.mlp.fc1.bias"):
        expected = saved["averaged"][0][name]
        for step in range(1, 10):
            trained, decay = saved["plain"][step][name], min(0.3, (1 + step) / (10 + step))
            np.testing.assert_array_equal(saved["averaged"][step][f"trained/{name}"], trained)
            expected = decay * expected + (1 - decay) * trained
            np.testing.assert_allclose(saved["averaged"][step][name], expected, rtol=1e-5, atol=1e-7)


def test_the_average_is_what_is_scored_and_loaded(runs):
    (result,) = read_results(results_path(runs / "averaged", 10))
    assert result.model_digest == load_model(runs / "averaged").digest != load_model(runs / "plain").digest


def test_centres_start_at_the_means_of_their_classes_intact_images(runs, two_sets):
    crops, owners, first = [], [], 0
    for subset in mixture(two_sets, max_identities=30).subsets:
        stored = subset.stored(np.arange(subset.num_samples))
        for label in range(subset.num_classes):
            images = list(filter(None, read_jpegs(subset.shards, stored[subset.labels(stored) == label][:2])))
            crops += map(simplejpeg.decode_jpeg, images)
            owners += [first + label] * len(images)
        first += subset.num_classes
    assert (first, len(crops)) == (42, 81)
    model = load_model(runs / "plain", device="cpu")
    embeddings = torch.from_numpy(np.concatenate(list(model.embed_each(crops, np.asarray, flip=False))))
    sums = torch.zeros(42, 512).index_add(0, torch.tensor(owners), embeddings - embeddings.mean(0))
    random = initial_centers(range(42), 512, 0, torch.device("cpu"))
    expected = F.normalize(sums) * random.norm(dim=1, keepdim=True)
    expected[20] = random[20]
    centers = torch.from_numpy(saved_tensors(checkpoint_path(runs / "means", 1))["centers/weight"])
    torch.testing.assert_close(centers, expected, atol=2e-5, rtol=0)


def test_only_a_network_that_has_learnt_something_sets_the_centres():
    counts = [
        load_config("tiny", ["data.shards=x", *more]).head.init_images
        for more in ([], ["model.pretrained=true"], ["init_from=y"], ["init_from=y", "head.init_images=0"], [])
    ]
    assert counts == [0, 2, 2, 0, 0]


def test_a_class_gets_its_first_samples_however_the_set_is_scanned(shards, monkeypatch):
    monkeypatch.setattr(class_means, "_SAMPLES_PER_SCAN", 17)
    data = mixture(str(shards), max_images=120)
    stored = data.subsets[0].stored(np.arange(120))
    expected = [sample for label in range(5, 30) for sample in stored[data.subsets[0].labels(stored) == label][:3]]
    draws = class_means.first_of_each_class(data, range(5, 30), 3)
    assert np.concatenate([draw.samples for draw in draws]).tolist() == sorted(expected)
