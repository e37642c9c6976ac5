"""Scoring and its cache. The network is a tiny one with random weights, unless a test names another."""

import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from support import make_folder

from facedist.apps.mood import classifier
from facedist.apps.mood.labels import label_values
from facedist.apps.mood.score_cache import Score, ScoreCache
from facedist.apps.mood.sentiment import score_songs
from facedist.apps.mood.songs import Song
from facedist.errors import ConfigError

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "joy", "pain", "rain", "sun"]
TEXTS = ["joy", "pain rain", "sun sun joy a rain", "rain pain a a a pain sun joy"]


def save_model(
    folder, labels=("positive", "neutral", "negative"), kind=transformers.AutoModelForSequenceClassification, room=10
):
    """The default model's architecture and order of labels, with `room` for words in a window."""
    torch.manual_seed(0)
    sizes = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2, "max_position_embeddings": room + 4}
    config = transformers.DistilBertConfig(
        vocab_size=len(WORDS), id2label=dict(enumerate(labels)), initializer_range=0.3, **sizes
    )
    kind.from_config(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)}).save_pretrained(folder)
    return folder


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(classifier, "has_bf16", lambda _: False)
    return save_model(tmp_path / "model")


@pytest.fixture
def scored(monkeypatch):
    """The texts that have reached the network."""
    texts, score = [], classifier.Classifier.score
    monkeypatch.setattr(classifier.Classifier, "score", lambda self, new: texts.extend(new) or score(self, new))
    return texts


def score(texts, model):
    return list(score_songs([Song(1, "Song", text) for text in texts], str(model)).values())


def by_pipeline(texts, model, values):
    answers = transformers.pipeline("text-classification", str(model), top_k=None, device="cpu")(texts)
    return [sum(values[one["label"]] * one["score"] for one in answer) for answer in answers]


@pytest.mark.parametrize(
    ("labels", "values"),
    [
        (["POSITIVE", "NEGATIVE"], [1, 0]),
        (["neu", "pos", "neg"], [0.5, 1, 0]),
        (["5 stars", "1 star", "2 stars"], [1, 0, 0.25]),
        (["Very Negative", "Negative", "Neutral", "Positive", "Very Positive"], [0, 0.25, 0.5, 0.75, 1]),
        *((labels, None) for labels in (["LABEL_0", "LABEL_1"], ["0", "1"], ["LABEL_0"], ["neutral"])),
        *((labels, None) for labels in (["positive", "neutral"], ["positive", "negative", "toxic"])),
    ],
)
def test_labels_are_read_by_meaning(labels, values):
    assert label_values(labels) == values


@pytest.mark.parametrize("values", [{"positive": 1, "neutral": 0.5, "negative": 0}, {"positive": 1}])
def test_scores_are_those_of_the_library_s_pipeline(model, values):
    save_model(model, list(values))
    expected = by_pipeline(TEXTS, model, values)
    assert max(expected) - min(expected) > 0.01
    assert score(TEXTS, model) == pytest.approx(expected, abs=1e-4)


def test_a_sigmoid_of_negativity_is_turned_round(model, tmp_path):
    positive, negative = (score(TEXTS, save_model(tmp_path / label, [label])) for label in ("positive", "negative"))
    assert [1 - value for value in negative] == pytest.approx(positive, abs=2e-4)


def test_long_lyrics_are_scored_whole_in_windows_weighted_by_length(model):
    first, second, whole = score(["joy " * 5, "pain " * 6, "joy " * 5 + "pain " * 6], model)
    assert abs(first - second) > 0.05
    assert whole == pytest.approx((5 * first + 6 * second) / 11, abs=2e-4)
    assert score(["joy " * 300 + "pain " * 100], model)[0] == pytest.approx(
        0.75 * score(["joy " * 10], model)[0] + 0.25 * score(["pain " * 10], model)[0], abs=2e-4
    )


def test_a_score_in_bf16_does_not_depend_on_the_other_songs(model, monkeypatch):
    monkeypatch.setattr(classifier, "has_bf16", lambda _: True)
    scorer, chance = classifier.Classifier(save_model(model, room=124), "model"), random.Random(0)
    texts = [" ".join(chance.choices(WORDS[5:], k=length)) for length in range(1, 120, 2)]  # short ones never differ
    assert scorer.score(texts) == [scorer.score([text])[0] for text in texts]


def test_a_model_that_cannot_be_downloaded_gets_a_way_out(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match=r"absent/model could not be downloaded.*a folder.*such as nlptown/"):
        score(TEXTS, "absent/model")


def test_the_hub_is_asked_only_for_a_model_that_is_not_whole_on_disk(model, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.HfApi.repo_info", lambda *_, **__: 1 / 0)
    page = make_folder(tmp_path / "models--some--model", {"refs/main": b"0" * 40})
    kept = shutil.copytree(model, page / "snapshots" / ("0" * 40))
    assert score(TEXTS, "some/model") == score(TEXTS, model)
    assert "Fetching" not in capfd.readouterr().err
    (kept / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match="ZeroDivisionError"):
        score(TEXTS, "some/model")


def test_only_new_lyrics_or_a_changed_model_are_scored_again(model, scored):
    first = score(TEXTS, model)
    assert score([*TEXTS, "sun", "sun"], model)[:4] == first
    assert scored == [*TEXTS, "sun"]
    save_model(model, ["negative", "neutral", "positive"])
    assert [1 - value for value in score(TEXTS, model)] == pytest.approx(first, abs=2e-4)


def test_damage_to_the_cache_costs_only_the_damaged_scores(model, scored, tmp_path):
    first = score(TEXTS, model)
    [path] = (tmp_path / "cache" / "facedist-sentiment").iterdir()
    path.write_bytes(b"\xff\0 00000000\n 00000000" + path.read_bytes().replace(b" 0.", b" 1.", 1)[:-3])
    assert score(TEXTS, model) == score(TEXTS, model) == first
    assert scored == [*TEXTS, TEXTS[0], TEXTS[-1]]


def test_writers_at_once_keep_all_their_scores(model):
    def write(number):
        cache = ScoreCache(model)
        for part in range(20):
            cache.add({f"{number} {part} {n}": Score(n / 200, 0.0) for n in range(200)})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    cache = ScoreCache(model)
    assert all(cache.get(f"{a} {b} {n}") == (n / 200, 0) for a in range(4) for b in range(20) for n in range(200))


def test_a_cache_that_cannot_be_written_is_done_without(model, monkeypatch, capsys):
    first = score(TEXTS, model)
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert score(TEXTS, model) == first
    assert capsys.readouterr().err.count("Scores are not kept") == 1


def test_lyrics_in_a_language_that_the_model_lacks_are_named_on_every_run(model, capsys):
    for _ in range(2):
        score(["海が好き"], model)
        assert "does not know many of the words in Song" in capsys.readouterr().err


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: save_model(folder, ["LABEL_0", "LABEL_1"]), "has the labels LABEL_0, LABEL_1"),
        (lambda folder: save_model(folder, kind=transformers.AutoModel), "it has no weight classifier"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "a pickle could run code"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "cannot be loaded"),
        (lambda folder: (folder / "config.json").unlink(), "cannot be loaded"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "cannot be loaded"),
        (shutil.rmtree, "neither a folder nor a hub page's name"),
    ],
)
def test_a_model_that_would_give_nonsense_is_refused(model, spoil, message):
    spoil(model)
    with pytest.raises(ConfigError, match=message):
        score(TEXTS, model)


def test_a_model_s_own_code_is_never_run(model, tmp_path):
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(model, model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(ConfigError, match="cannot be loaded"):
        score(TEXTS, model)
    assert not (tmp_path / "ran").exists()


def test_a_config_cannot_choose_a_kernel(model):
    first = score(TEXTS, model)
    edit_config(model, attn_implementation="flash_attention_2", _attn_implementation="flash_attention_2")
    assert score(TEXTS, model) == first
