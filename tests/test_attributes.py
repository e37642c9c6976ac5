"""From the shards' attributes to labels, captions and losses, with no ranks."""

import math
import re
from collections import Counter

import numpy as np
import open_clip
import pytest
import reference
import torch
import torch.nn.functional as F
from sets import packed, write_cacd
from support import jpeg, make_folder

from facedist.backbones.clip_text import TextTower
from facedist.config.loader import load_config
from facedist.config.schema import Model
from facedist.data.captions import CaptionTokens
from facedist.data.mixture import Draw
from facedist.errors import FacedistError
from facedist.heads.attributes import draw_task
from facedist.heads.contrastive import ImageSide, contrastive_loss
from facedist.packing.pack import pack
from facedist.training.changes import check_resume
from facedist.training.plan import make_plan, shares_text_space, text_model

TEXT = ["text.share=0.2", "text.model=clip_vit_b32"]
HAIR = "attributes.combine.hair=[black_hair, brown_hair, gray_hair, blond_hair]"
TINY = {"width": 8, "heads": 1, "layers": 1}


@pytest.fixture
def plan(tmp_path):
    def make(shards, *overrides):
        locations = ", ".join(map(str, shards if isinstance(shards, list) else [shards]))
        return make_plan(load_config("tiny", [f"data.shards=[{locations}]", f"run_dir={tmp_path}/run", *overrides]), 1)

    return make


def pack_rows(root, header, *rows):
    """Two people, and an image for each row."""
    files = {f"{'ab'[at % 2]}/{at}.jpg": jpeg(len(root.name) * 100 + at) for at in range(len(rows))}
    lines = [f"path,{header}", *(f"{name},{row}" for name, row in zip(files, rows, strict=True))]
    make_folder(root, {f"faces/{name}": data for name, data in files.items()} | {"a.csv": "\n".join(lines).encode()})
    pack(root / "faces", root / "shards", attributes=[root / "a.csv"])
    return root / "shards"


def all_codes(data, number=0):
    samples = np.arange(data.subsets[number].num_samples)
    return data.attribute_codes(Draw(np.full_like(samples, number), samples))


def labels(data, number=0):
    """Of each image, in a fixed order."""
    columns = data.attributes.values.items()
    rows = [zip(columns, row, strict=True) for row in all_codes(data, number)]
    return sorted(({name: values[code] for (name, values), code in row if code >= 0} for row in rows), key=repr)


def caption(plan, **values):
    table = plan.data.attributes
    codes = [table.values[name].index(values[name]) if name in values else -1 for name in table.described]
    return "".join(plan.captions.parts(codes))


def test_all_tasks_have_the_labels_that_the_tars_hold(plan, maad_shards):
    expected = sorted((dict(sorted(attributes.items())) for _, attributes, _ in packed(maad_shards)), key=repr)
    data = plan(maad_shards, "attributes.tasks=all").data
    assert len(data.attributes.tasks) == 48
    assert labels(data) == expected


def test_mixed_sets_may_lack_an_attribute_or_number_its_values_differently(plan, tmp_path):
    one = pack_rows(tmp_path / "one", "mood,hat,size", "sad,1,1", "wry,0,2")
    other = pack_rows(tmp_path / "other", "size,mood", "big,calm", "small,sad")
    data = plan([one, other], "attributes.tasks=[mood, hat]").data
    assert labels(data, 0) == [{"hat": False, "mood": "wry"}, {"hat": True, "mood": "sad"}]
    assert labels(data, 1) == [{"mood": "calm"}, {"mood": "sad"}]
    with pytest.raises(FacedistError, match="size holds numbers in one set and words in another"):
        plan([one, other], "attributes.tasks=size")
    assert list(plan([one, other], "attributes.tasks=all").data.attributes.tasks) == ["hat", "mood"]


def test_a_combination_is_its_one_yes_or_none_or_unlabelled(plan, tmp_path):
    shards = pack_rows(tmp_path / "set", "sun,plain", "1,0", "0,1", ",1", "0,0", "1,1", "0,")
    found = labels(plan(shards, "attributes.tasks=all", "attributes.combine.glasses=[sun, plain]").data)
    assert Counter(row.get("glasses") for row in found) == {"sun": 1, "plain": 2, "none": 1, None: 2}


def test_ages_are_learnt_in_ranges_and_refused_without(plan, tmp_path):
    pack(write_cacd(tmp_path / "cacd"), tmp_path / "shards")
    ranged = plan(tmp_path / "shards", "attributes.tasks=age", "attributes.bins.age=[20, 40, 60]", *TEXT)
    assert Counter(row["age"] for row in labels(ranged.data)) == {"under 20": 1, "40 to 60": 2, "60 or more": 1}
    assert caption(ranged, age="under 20") == "a photo of a person aged under 20"
    many = pack_rows(tmp_path / "many", "age,hat", *(f"{age},{age % 2}" for age in range(20, 40)))
    with pytest.raises(FacedistError, match=r"age has 20 different numbers.*attributes\.bins\.age"):
        plan(many, "attributes.tasks=age")
    data = plan(many, "attributes.tasks=all").data
    assert list(data.attributes.tasks) == ["hat"]
    assert any(note.startswith("Left out: age") for note in data.notes)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["attributes.tasks=Wearing_Hat"], "no attribute Wearing_Hat. Did you mean wearing_hat?"),
        (["attributes.tasks=x", "attributes.combine.x=[gender, male]"], "yes or no can be combined, and gender is"),
        (["attributes.tasks=male", "attributes.combine.male=[long_hair]"], "has an attribute of that name"),
        (["attributes.tasks=male", "attributes.bins.male=[1]"], "only numbers can be divided"),
        (["attributes.tasks=male", "attributes.bins.agee=[1]"], "attributes.bins: data.shards has no attribute agee"),
        (
            ["attributes.tasks=male", "data.max_images=3", "data.subset_seed=1"],
            "no image of this run has a label for male",
        ),
        (["attributes.tasks=male", "attributes.share=0.9", *TEXT], "add up to more than 1"),
        (["attributes.tasks={male: 0}"], "each weight should be a number above 0"),
        (["attributes.mode=roulette"], "mode has no effect without tasks"),
        (["attributes.labelled_share=0.5"], "labelled_share has no effect"),
        (["attributes.bins.age=[1]"], "attributes.bins has no effect without attributes.tasks or text.share"),
        (["attributes.tasks=male", HAIR], "attributes.combine.hair has no effect. Add it to attributes.tasks"),
        (["text.train=false"], "train has no effect"),
        (["text.share=0.2"], "timm:resnet10t has no text tower. Set text.model"),
        ([*TEXT, "text.attributes=gendr"], "text.attributes: data.shards has no attribute gendr"),
        ([*TEXT, "text.phrases.wearing_cap=capped"], "Did you mean wearing_hat?"),
        ([*TEXT, "text.phrases.gender={x: someone}"], "it has no value x, only f, m"),
        ([*TEXT, "text.phrases.gender=someone"], "put {} where the value goes"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(plan, vggface2_shards, overrides, message):
    with pytest.raises(FacedistError, match=re.escape(message)):
        plan(vggface2_shards, *overrides)


def test_all_leaves_out_what_no_image_of_the_subset_has(plan, vggface2_shards):
    subset = "data.max_images=3", "data.subset_seed=1"
    made = plan(vggface2_shards, "attributes.tasks=all", *TEXT, *subset)
    assert list(made.data.attributes.tasks) == made.data.attributes.described == ["gender"]
    assert "Left out: no image of this run has a label for wearing_hat." in made.notes
    assert all_codes(made.data).shape == (3, 1)


def test_a_run_says_at_its_start_what_it_will_not_use(plan, vggface2_shards):
    usual = plan(vggface2_shards, "attributes.tasks=gender", "schedule.phases=[{steps: 49}, {}]").notes
    idle = plan(vggface2_shards, "attributes={tasks: gender, share: 1}", "schedule.phases=[{steps: 50}, {}]").notes
    identities, phase = (note for note in idle if note not in usual)
    assert "embeddings are not trained" in identities
    assert phase == "Phase 2 is not due within this run, but after step 50."


def test_shards_without_attributes_are_refused(plan, shards):
    with pytest.raises(FacedistError, match="needs attributes"):
        plan(shards, "attributes.tasks=all")


def test_other_attributes_are_other_data_only_for_a_run_that_uses_them(plan, tmp_path):
    one, other = pack_rows(tmp_path / "a", "n", "2", "3"), pack_rows(tmp_path / "b", "n", "3", "2")
    now = plan(other)
    check_resume(plan(one).record(1, {}, 0), now.config, now.data)
    now = plan(other, "attributes.tasks=n")
    with pytest.raises(FacedistError, match="other attributes make another data set"):
        check_resume(plan(one, "attributes.tasks=n").record(1, {}, 0), now.config, now.data)


def test_labelled_images_take_their_share_and_every_image_still_comes(plan, vggface2_shards):
    settings = "attributes.tasks=[gender, wearing_hat]", "attributes.labelled_share=0.5"
    data, positions = plan(vggface2_shards, *settings).data, np.arange(192)
    draw = data.draw(positions, 3)
    has_label = all_codes(data)[:, 1] >= 0
    assert np.bincount(draw.samples).tolist() == np.where(has_label, 1 + 96 // 12, 1).tolist()
    assert data.draw(positions[5::7], 3).samples.tolist() == draw.samples[5::7].tolist()


def test_the_roulette_follows_its_weights():
    drawn = np.bincount([draw_task([3, 1, 4], 0, step) for step in range(4000)])
    assert drawn / 4000 == pytest.approx([3 / 8, 1 / 8, 4 / 8], abs=0.02)


def test_captions_say_what_an_image_has(plan, vggface2_shards, maad_shards):
    vgg, maad = plan(vggface2_shards, *TEXT, HAIR), plan(maad_shards, *TEXT)
    assert caption(vgg, gender="f", male=False, hair="blond_hair") == "a photo of a woman with blond hair"
    assert caption(vgg, wearing_hat=True, sunglasses=True) == "a photo of a person wearing sunglasses, wearing a hat"
    assert caption(vgg) == caption(vgg, wearing_hat=False, hair="none") == ""
    assert caption(maad, male=True, no_beard=False) == "a photo of a man with a beard"
    assert caption(maad, no_beard=True) == ""
    assert caption(maad, no_eyewear=False, eyeglasses=True) == "a photo of a person wearing glasses"
    own = ["text.opening=a portrait of", "text.phrases={wearing_hat: {false: with no hat}, gray_hair: going grey}"]
    own = plan(vggface2_shards, *TEXT, HAIR, *own, "text.attributes=[hair, wearing_hat]")
    assert caption(own, wearing_hat=False, hair="gray_hair") == "a portrait of a person going grey, with no hat"
    assert caption(own, wearing_hat=True) == "a portrait of a person wearing a hat"


@pytest.mark.parametrize("room", [75, 16])
def test_tokens_are_the_tokenizers_and_a_long_caption_loses_whole_phrases(plan, maad_shards, room):
    made, encode = plan(maad_shards, *TEXT), open_clip.SimpleTokenizer().encode
    codes = all_codes(made.data)
    distinct, targets = CaptionTokens(made.captions, encode, room).distinct(codes)
    assert len(set(distinct)) == len(distinct) == len(set(targets.tolist()))
    for row, target in zip(codes[:12, made.captions.columns].tolist(), targets, strict=False):
        parts = made.captions.parts(row)
        starts = [tuple(encode("".join(parts[:end]))) for end in range(len(parts) + 1)]
        assert distinct[target] == max((tokens for tokens in starts if len(tokens) <= room), key=len)
    with pytest.raises(FacedistError, match="has room for 6"):
        CaptionTokens(made.captions, encode, 6)


def test_the_text_tower_is_the_backbones_unless_another_is_named(plan, maad_shards):
    clip = "model.backbone=clip_vit_b16", "model.pretrained=true", "model.input_size=32", "text.share=0.2"
    own, other = (text_model(plan(maad_shards, *clip, *more).config) for more in ([], ["text.model=clip_vit_b32"]))
    assert (own.backbone, own.pretrained, own.args) == ("open_clip:ViT-B-16", "laion2b_s34b_b88k", {})
    assert (other.backbone, other.pretrained) == ("open_clip:ViT-B-32", "laion2b_s34b_b79k")


@pytest.mark.parametrize(
    ("overrides", "pretrained", "shares"),
    [
        ([], False, True),
        (["model.pretrained=true"], True, True),
        (["text.train=false"], True, False),
        (["init_from=earlier"], True, False),
        (["model.pretrained=datacomp_xl_s13b_b90k", "text.model=clip_vit_b32"], True, False),
    ],
)
def test_a_tower_is_fresh_or_needs_no_projection_only_beside_its_own_image_tower(overrides, pretrained, shares):
    config = load_config("tiny", ["data.shards=x", "model.backbone=clip_vit_b32", "text.share=0.2", *overrides])
    assert (bool(text_model(config).pretrained), shares_text_space(config)) == (pretrained, shares)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "open_clip:ViT-B-16-SigLIP"}, "another tokenizer"),
        ({"pretrained": "openai", "args": {}}, "Set text.model=open_clip:ViT-B-32-quickgelu"),
        ({"pretrained": "laion2b_s34b_b79k", "args": {"heads": 4}}, "text.args would alter the tower"),
        ({"pretrained": "absent.pt"}, "text.pretrained is 'absent.pt'"),
        ({"args": {"pool_type": "last"}}, "text.args.pool_type"),
    ],
)
def test_a_tower_that_cannot_be_used_is_refused(settings, message):
    with pytest.raises(FacedistError, match=message):
        TextTower(Model(**{"backbone": "open_clip:ViT-B-32", "args": TINY} | settings))


def test_with_distinct_captions_the_loss_is_open_clips():
    images, captions = (F.normalize(torch.randn(9, 5, dtype=torch.float64)).requires_grad_() for _ in range(2))
    ours, theirs = contrastive_loss(30 * images, captions, torch.arange(9)), open_clip.ClipLoss()(images, captions, 30)
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, [images, captions])) for loss in (ours, theirs)))


def test_faces_that_share_a_caption_are_not_each_others_negatives():
    images, captions, targets = torch.randn(6, 5), F.normalize(torch.randn(3, 5)), torch.tensor([0, 1, 0, -1, 0, 1])
    expected = reference.clip_loss(images, ["a", "b", "a", "", "a", "b"], {"a": captions[0], "b": captions[1]})
    torch.testing.assert_close(contrastive_loss(images, captions, targets), expected)
    assert contrastive_loss(images, captions, torch.zeros(6, dtype=torch.int64)) == 0


def test_the_scale_stays_within_clips_limit():
    side = ImageSide(100, None, torch.device("cpu"))
    side.weights["log_scale"].data += 1
    side.clamp()
    assert math.isclose(side(torch.randn(1, 4)).norm().item(), 100, rel_tol=1e-5)
