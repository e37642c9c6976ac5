"""Attribute heads and text supervision in training, on real ranks."""

import json
import shutil

import numpy as np
import open_clip
import pytest
import reference
import safetensors.torch
import torch
from support import (
    FACEDIST,
    ONE_THREAD,
    assert_same_run,
    damage_image,
    metrics,
    run,
    run_cases,
    saved_tensors,
    wandb_history,
)
from test_equivalence import BASE, joined, update_error

from facedist import load_model
from facedist.checkpoint.store import checkpoint_path, list_checkpoints
from facedist.config.loader import load_config
from facedist.data.order import BatchLayout
from facedist.packing.pack import pack
from facedist.shards.reader import ShardSet
from facedist.training.plan import make_plan

TOWER = {"width": 8, "heads": 1, "layers": 1}
TASKS = [
    "attributes.tasks={gender: 2, hair_color: 1, wearing_hat: 1}",
    "attributes.combine.hair_color=[black_hair, brown_hair, gray_hair, blond_hair]",
    "attributes.share=0.4",
    "attributes.lr=0.05",
]
TEXT = [f"text={{share: 0.3, lr: 0.02, model: 'open_clip:ViT-B-32', pretrained: false, args: {json.dumps(TOWER)}}}"]
MAAD, PASSES = "data.shards={maad}", "micro_batch_size=2"
# VGGFace2's labels then leave out a rank in some steps, and both in others.
RARE = ["global_batch_size=6", "max_steps=6"]
KINDS = {
    "all": [*TASKS, *RARE],
    "roulette": [*TASKS, *RARE, "attributes.mode=roulette"],
    "trained": [*TEXT, *RARE, "text.attributes=[wearing_hat, long_hair]", "attributes.labelled_share=0.08"],
    "frozen": [*TEXT, *TASKS, MAAD, "text.train=false"],
}
STEPS = {f"{kind}-zero{stage}": [*KINDS[kind], f"engine.zero_stage={stage}"] for kind in KINDS for stage in (1, 2)}
STEPS |= {f"passes-zero{stage}": [*TASKS, *TEXT, MAAD, PASSES, f"engine.zero_stage={stage}"] for stage in (0, 1, 2)}
STEPS["no-identities"] = [*TASKS, "attributes.share=1"]
STEPS["damaged"] = [*TASKS, *TEXT, "data.shards={damaged}", PASSES]
STEPS["options"] = [*STEPS["passes-zero1"], "optimizer.layer_decay=0.5", "optimizer.ema_decay=0.9"]
STEPS["options"] += ["engine.recompute_activations=true", "engine.clip_norm=1"]
OTHERS = {
    "bf16": [*BASE, *STEPS["passes-zero1"], "engine.precision=bf16"],
    "dropout": [*TEXT, *TASKS, MAAD, "model.input_size=32", "model.args.drop_rate=0.5", "max_steps=1"],
}
OTHERS["dropout"] += ["global_batch_size=12", "micro_batch_size=3"]
# With a checkpoint between two rows.
RUN = [*BASE, *TASKS, *TEXT, MAAD, "micro_batch_size=3", "max_steps=6", "log_every=3", "checkpoint.every_steps=4"]
RUN += ["attributes.mode=roulette", "text.attributes=[gender, hair_color, wearing_hat, smiling, bald]"]
RUNS = {
    "trained": [*RUN, "text.pretrained={weights}", "optimizer.ema_decay=0.9", "data.workers=1"],
    "frozen": [*RUN, "text.train=false", "wandb.mode=offline"],
}
LEARNING = [MAAD, "attributes={tasks: wearing_hat, share: 1, lr: 0.01}", "model.input_size=32", "max_steps=30"]
LEARNING += ["global_batch_size=24", "evaluation.pairs={pairs}"]
POISONED = [*STEPS["options"], "schedule.margin_warmup_steps=4"]


@pytest.fixture(scope="module")
def root(maad_shards, tmp_path_factory):
    root = tmp_path_factory.mktemp("supervised")
    damaged = ShardSet(shutil.copytree(maad_shards, root / "damaged"))
    for sample in range(0, 96, 6):
        damage_image(damaged, sample)
    weights = open_clip.transformer.TextTransformer(**TOWER).state_dict()
    safetensors.torch.save_file(weights, root / "tower.safetensors")
    return root


@pytest.fixture(scope="module")
def overrides(root, faces, maad_shards, vggface2_shards):
    def fill(texts, run_dir="unused"):
        paths = {"{maad}": maad_shards, "{damaged}": root / "damaged", "{weights}": root / "tower.safetensors"}
        for name, path in (paths | {"{pairs}": faces / "pairs.txt"}).items():
            texts = [text.replace(name, str(path)) for text in texts]
        return [f"data.shards={vggface2_shards}", f"run_dir={root / run_dir}", *texts]

    return fill


@pytest.fixture(scope="module")
def trained(root, overrides, tmp_path_factory):
    """For each number of ranks, and each case, the ranks' results. The runs are left in `root`."""
    cases = {name: [*BASE, *texts] for name, texts in STEPS.items()} | OTHERS
    steps = {name: ["steps", *overrides(texts)] for name, texts in cases.items()}
    more = {2: {}, 1: {"learning": ["run", "tiny", *overrides(LEARNING, "learning")]}}
    more[2] |= {f"poisoned-{where}": ["poison", where, *overrides([*BASE, *POISONED])] for where in ("input", "")}
    for name, texts in RUNS.items():
        more[2][name] = ["run", "tiny", *overrides(texts, name)]
        for size in more:
            copy = f"{name}-on-{size}"
            more[size][copy] = ["run", str(checkpoint_path(root / name, 4)), f"run_dir={root / copy}"]
    found = {
        size: run_cases(size, "supervise", steps | more[size], tmp_path_factory.mktemp("ranks"))[0] for size in more
    }
    return {size: {name: [rank[name] for rank in ranks] for name in ranks[0]} for size, ranks in found.items()}


def errors(ranks, weights, centers, heads):
    """Of each part's update, or of the part itself where it should stay as it was."""
    found, before = {}, ranks[0]["before"]
    for rank in ranks:
        parts = {"embedder": [list(side.values()) for side in (before["embedder"], rank["after"]["embedder"], weights)]}
        parts["centers"] = [joined(ranks, "before")], [joined(ranks, "after")], [centers]
        for prefix in {name.rpartition("/")[0] if name[0] == "a" else name.partition(".")[0] for name in heads}:
            sides = before["heads"], rank["after"]["heads"], heads
            parts[prefix] = [[side[name].detach() for name in heads if name.startswith(prefix)] for side in sides]
        for part, (start, end, expected) in parts.items():
            same = all(torch.equal(one.double(), other.double()) for one, other in zip(end, expected, strict=True))
            found[part] = max(found.get(part, 0), 0 if same else update_error(start, end, expected))
    return found


def assert_small(found, tolerance):
    """Adam divides each gradient by its own size, which magnifies the rounding of the projection's smallest. The scale
    is one fp32 number, whose steps may all but cancel.
    """
    limits = dict.fromkeys(["text/projection", "text/log_scale"], max(tolerance, 1e-3))
    assert all(error < limits.get(part, tolerance) for part, error in found.items()), found


def assert_matches_reference(ranks, overrides, tolerance):
    config, before = load_config("tiny", overrides), ranks[0]["before"]
    classes = [
        [number for part in step for number in part] for step in zip(*(r["classes"] for r in ranks), strict=True)
    ]
    heads = reference.Heads(config, before["heads"])
    weights, centers, figures = reference.train(config, before["embedder"], joined(ranks, "before"), classes, heads)
    found = errors(ranks, weights, centers, heads.weights)
    print(f"relative error of the update: {max(found.values()):.1e}")
    assert_small(found, tolerance)
    for rank in ranks:
        for own, expected in zip(rank["figures"], figures, strict=True):
            assert {name: own[name] for name in expected} == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("case", STEPS)
def test_two_ranks_equal_one_and_a_plain_reference(trained, overrides, case):
    two, (one,) = trained[2][case], trained[1][case]
    assert_matches_reference(two, overrides([*BASE, *STEPS[case]]), 1e-4)
    assert_small(errors(two, *(one["after"][part] for part in ("embedder", "centers", "heads"))), 1e-4)
    torch.testing.assert_close(two[0]["after"]["heads"], two[1]["after"]["heads"], rtol=0, atol=0)
    assert two[0]["figures"] == [pytest.approx(figures, rel=2e-4) for figures in one["figures"]]
    assert [rank["host_waits"] for rank in two] == [1, 1]


def test_bf16_stays_close(trained, overrides):
    assert_matches_reference(trained[2]["bf16"], overrides(OTHERS["bf16"]), 0.2)


def test_a_skipped_step_leaves_no_trace_in_the_heads_the_tower_or_the_average(trained):
    for ours, without in zip(trained[2]["poisoned-input"], trained[2]["poisoned-"], strict=True):
        assert ours["figures"] == without["figures"]
        torch.testing.assert_close(ours["tensors"], without["tensors"], rtol=0, atol=0)


def test_a_later_pass_repeats_its_preview_under_dropout_and_batchnorm(trained):
    (rank,) = trained[1]["dropout"]
    previews, passes = rank["features"][:3], rank["features"][3:7]
    torch.testing.assert_close(previews, passes[1:], rtol=0, atol=0)
    assert 0.3 < (passes[1] == 0).float().mean() < 0.9


@pytest.mark.parametrize(("kind", "counts"), [("all", {0, 1}), ("roulette", {0, 1}), ("trained", {0, 1, 2})])
def test_the_cases_have_steps_in_which_a_rank_or_every_rank_has_no_label(overrides, kind, counts):
    data, found = make_plan(load_config("tiny", overrides([*BASE, *KINDS[kind]])), 2).data, set()
    for step in range(6):
        codes = data.attribute_codes(data.draw(BatchLayout(1, 2, 3).positions(step).ravel(), 0))
        found.add((codes[:, list(data.attributes.values).index("wearing_hat")] >= 0).reshape(2, 3).any(1).sum())
    assert found >= counts


def test_a_caption_is_encoded_once_over_all_ranks_and_passes(trained):
    ranks = trained[2]["passes-zero2"]
    for step, figures in enumerate(ranks[0]["figures"]):
        captions = [tokens for rank in ranks for tokens in rank["encoded"][step] if tokens]
        assert len(captions) == len(set(captions)) == figures["captions"] < 12


def test_a_frozen_tower_encodes_only_what_it_has_not_kept(trained):
    (rank,) = trained[1]["frozen-zero1"]
    assert len(rank["encoded"]) <= 3  # and none in the two times that the last step is taken again
    assert sum(map(len, rank["encoded"])) < sum(figures["captions"] for figures in rank["figures"])


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_equals_an_unbroken_one_without_the_pretrained_weights(trained, root, name):
    assert not (root / "tower.safetensors").exists()
    assert_same_run(root / f"{name}-on-2", root / name)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_continues_on_another_number_of_ranks(trained, root, name):
    start, end = map(saved_tensors, list_checkpoints(root / name))
    moved = saved_tensors(list_checkpoints(root / f"{name}-on-1")[-1])
    assert moved.keys() == end.keys()
    for key in (key for key in end if not key.startswith("text/cache/")):  # whose rows may come in another order
        assert np.linalg.norm(moved[key] - end[key]) <= 0.01 * np.linalg.norm(end[key] - start[key]) + 1e-6, key
    assert [row["loss"] for row in metrics(root / f"{name}-on-1")] == pytest.approx(
        [row["loss"] for row in metrics(root / name)], rel=1e-4
    )


def test_the_figures_reach_the_metrics_and_wandb(trained, root):
    rows = metrics(root / "frozen")
    assert wandb_history(root / "frozen") == rows
    for row in rows:
        assert row["loss"] == pytest.approx(
            0.3 * row["loss_margin"] + 0.4 * row["loss_attributes"] + 0.3 * row["loss_text"]
        )
        assert row["accuracy/gender"] * 36 == pytest.approx(round(row["accuracy/gender"] * 36))
        assert 0 <= row["accuracy/hair_color"] <= 1 < row["attribute_loss/hair_color"]


def test_a_checkpoint_describes_its_heads_and_ships_the_embedder_alone(trained, root):
    tensors = saved_tensors(list_checkpoints(root / "trained")[-1])
    values = json.loads(tensors["attributes/hair_color/values"].tobytes())
    assert values == ["black_hair", "brown_hair", "gray_hair", "blond_hair", "none"]
    assert tensors["attributes/hair_color/weight"].shape == (5, 24)
    assert load_model(root / "trained").embed(np.zeros((1, 112, 112, 3), np.uint8), aligned=True).shape == (1, 32)


def test_a_learnable_attribute_is_learnt(trained, root):
    first, *_, last = metrics(root / "learning")
    assert first["accuracy/wearing_hat"] < last["accuracy/wearing_hat"] > 0.95
    assert last["loss"] == last["loss_attributes"]
    assert "loss_margin" not in last
    assert (last["lr_centers"], last["sampled_classes"]) == (None, 0)


def test_a_run_without_the_identity_loss_has_no_centres_and_leaves_the_neck_alone(trained, root):
    assert ["eval/center_cosine" in row for row in metrics(root / "learning", "eval/auc")] == [False, False]
    assert not [name for name in saved_tensors(list_checkpoints(root / "learning")[-1]) if name.startswith("centers/")]
    (rank,) = trained[1]["no-identities"]
    assert torch.equal(*(rank[when]["embedder"]["projection.weight"] for when in ("before", "after")))


@pytest.mark.slow
def test_pretrained_clip_lowers_the_contrastive_loss_on_real_faces(fer2013, tmp_path):
    pack(fer2013, tmp_path / "shards", split="test")
    (tmp_path / "clip.yaml").write_text(
        """
        model: {backbone: "open_clip:ViT-B-32-quickgelu", pretrained: openai, input_size: 96}
        text: {share: 1, train: false}
        optimizer: {lr: 3.0e-6}
        data: {max_images: 24}
        engine: {compile: false}
        global_batch_size: 12
        max_steps: 6
        log_every: 2
        """
    )
    settings = [f"data.shards={tmp_path / 'shards'}", f"run_dir={tmp_path / 'run'}"]
    run(*FACEDIST, "train", tmp_path / "clip.yaml", *settings, "--nproc", 1, env=ONE_THREAD)
    first, _, last = metrics(tmp_path / "run")  # each over the same 24 faces
    print(first, last)
    assert first["text_scale"] == pytest.approx(100, rel=0.01)
    assert last["loss_text"] < 0.8 * first["loss_text"]
    shutil.rmtree(tmp_path / "run")


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["passes-zero1", "frozen-zero2"])
def test_replayed_graphs_make_the_same_update_and_wait_once(overrides, tmp_path, case):
    settings = overrides([*BASE, *STEPS[case], "engine.compile=true"])
    ranks = [rank[case] for rank in run_cases(1, "take_steps", {case: settings}, tmp_path, env={})[0]]
    assert_matches_reference(ranks, settings, 1e-3)
    assert ranks[0]["replays"] > ranks[0]["graphs_not_recorded"] == 0
    assert ranks[0]["host_waits"] == 1
