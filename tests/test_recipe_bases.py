from pathlib import Path

import pytest

from facedist.config.loader import load_config
from facedist.errors import ConfigError

PARENT = """
run_dir: runs/parent
max_steps: 5
data: {shards: [a, b]}
model: {backbone: "timm:resnet18", args: {channels: [1, 2], stem_width: 16}}
head: {scale: 24, cosine_margin: 0.3, optimizer: {name: adamw, lr: 0.02}}
augmentation: {zoom: 0.1}
"""


@pytest.fixture
def child(tmp_path):
    (tmp_path / "parent.yaml").write_text(PARENT)

    def load(text, *overrides):
        (tmp_path / "child.yaml").write_text(text)
        return load_config(str(tmp_path / "child.yaml"), overrides)

    return load


def test_sections_merge_and_lists_are_replaced(child):
    config = child("base: parent.yaml\nhead: {optimizer: {lr: 0.5}}\nmodel: {args: {channels: [3]}}", "max_steps=7")
    assert (config.head.scale, config.head.optimizer.name, config.head.optimizer.lr) == (24, "adamw", 0.5)
    assert (config.model.args, config.max_steps) == ({"channels": [3], "stem_width": 16}, 7)
    assert config.run_dir == Path.cwd() / "runs/child"


def test_null_clears(child):
    config = child(
        "base: parent.yaml\naugmentation: null\nengine: {clip_norm: null}\nmodel: {args: {stem_width: null}}\n"
        "head: {scale: null, margin: arcface, cosine_margin: null}"
    )
    assert (config.augmentation.zoom, config.engine.clip_norm, config.model.args) == (0, None, {"channels": [1, 2]})
    assert (config.head.scale, config.head.angular_margin) == (64, 0.5)


def test_another_margin_leaves_the_old_ones_settings_behind(child):
    for config in (child("base: parent.yaml\nhead: {margin: arcface}"), child(PARENT, "head.margin=arcface")):
        assert (config.head.cosine_margin, config.head.angular_margin, config.head.scale) == (None, 0.5, 24)
    assert child("base: parent.yaml\nhead: {margin: null}").head.cosine_margin == 0.3
    assert child(PARENT, "head.margin=combined").head.cosine_margin == 0.3
    assert child("base: lfw-dev", "data.shards=a", "optimizer.name=sgd").optimizer.beta2 is None


@pytest.mark.parametrize(
    "given",
    [
        ["base: parent.yaml\nhead: {cosine_margin: 0.2, margin: arcface}"],
        [PARENT, "head.cosine_margin=0.2", "head.margin=arcface"],
        [PARENT, "head.margin=arcface", "head.cosine_margin=0.2"],
    ],
)
def test_a_setting_that_comes_with_a_margin_that_ignores_it_is_refused(child, given):
    with pytest.raises(ConfigError, match="cosine_margin has no effect"):
        child(*given)


def test_a_section_that_is_commented_out_clears_nothing(child):
    config = child("base: parent.yaml\naugmentation:\n  # zoom: 0.2\nhead:\n  optimizer:\ntext:\n  model:")
    assert config == child("base: parent.yaml")


def test_empty_arguments_replace_those_of_the_base(child):
    assert child("base: parent.yaml\nmodel: {backbone: dat_t, args: {}}").model.args == {}


def test_a_built_in_base_gives_its_own_settings(child):
    given = ["data.shards=x", "run_dir=y"]
    assert child("base: tiny", *given) == load_config("tiny", given)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base: parent.yaml\nhead: {angular_margin: 1}", r"settings of parent.yaml.*angular_margin .* set it to null"),
        ("base: child.yaml", "its own base: .*child.yaml -> .*child.yaml"),
        ("base: tiyn", "child.yaml: base tiyn is neither.*Did you mean tiny"),
        ("base: [tiny]", "one recipe"),
        ("base: 0.yaml", "8 others at most"),
        ("base: parent.yaml\nhead: {scael: null}", "Did you mean head.scale"),
        ("a0: &a0 {x: 1}" + "".join(f"\na{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}" for n in range(20)), "its aliases"),
        ("head: &loop {optimizer: *loop}", "over 100,000 values"),
    ],
    ids=lambda text: text[-20:],
)
def test_a_wrong_base_is_named(child, tmp_path, text, message):
    for number in range(9):
        (tmp_path / f"{number}.yaml").write_text(f"base: {number + 1}.yaml")
    with pytest.raises(ConfigError, match=message):
        child(text)
