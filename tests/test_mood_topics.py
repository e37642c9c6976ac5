"""Each song of tests/lyrics/topics-*.csv has a place and a season, which its title names. Either could group them."""

import pytest
from support import ROOT

from facedist.apps.mood.songs import Song, read_songs
from facedist.apps.mood.topics import find_topics, pick_topic
from facedist.apps.mood.words import content_words
from facedist.errors import FacedistError

ENGLISH, JAPANESE = (read_songs(ROOT / "tests" / "lyrics" / f"topics-{language}.csv") for language in ("en", "ja"))


@pytest.mark.parametrize(
    ("songs", "seeds"),
    [
        (ENGLISH, ["sea=Waves,harbour", "city=taxi, street"]),
        (ENGLISH, ["city=taxi, street", "sea=Waves,harbour"]),
        (ENGLISH, ["winter=snow frost", "summer=sun,heat"]),
        (JAPANESE, ["海、波", "街、駅"]),
        (JAPANESE, ["冬,雪", "夏,花火"]),
    ],
)
def test_seed_words_decide_the_grouping(songs, seeds):
    topics = find_topics(songs, seeds)
    assert len(topics) == 2
    for topic, seed in zip(topics, seeds, strict=True):
        assert seed.startswith(topic.name)
        assert topic.songs == [song for song in songs if topic.name in song.title]


def test_a_topic_learns_words_beyond_its_seeds():
    sea, city = find_topics(ENGLISH, ["wave", "taxi"])
    assert sea.songs == [song for song in ENGLISH if "sea" in song.title]
    assert any("wave" not in song.lyrics for song in sea.songs)
    assert len({"sailor", "boat", "gull", "harbour", "salt", "tide", "anchor", "ocean"} & set(sea.words)) >= 3
    assert len({"neon", "street", "crowd", "subway", "traffic", "tower", "avenue"} & set(city.words)) >= 3


def test_a_small_library_s_topics_list_only_their_own_words_and_are_picked_by_them():
    lyrics = ["海の波", "海と船", "波と船", "街の駅", "街の電車", "駅の電車"]
    topics = find_topics([Song(n, text, text) for n, text in enumerate(lyrics)], ["港＝海，波"])  # noqa: RUF001
    assert [set(topic.words) for topic in topics] == [{"海", "波", "船"}, {"街", "駅", "電車"}]
    assert [pick_topic(topics, choice).number for choice in ("港", "船", "電車")] == [1, 1, 2]
    with pytest.raises(FacedistError, match="several topics have the word 船"):
        pick_topic([*topics, topics[0]], "船")


def test_one_topic_can_span_both_languages():
    songs = ENGLISH + JAPANESE
    topics = find_topics(songs, ["cold=snow,frost,ice,雪,冬,氷", "hot=sun,heat,夏,花火,太陽"], 2)
    assert topics[0].songs == [song for song in songs if "winter" in song.title or "冬" in song.title]


def test_topics_without_seeds_are_the_same_in_any_order_of_the_table():
    first, second = (find_topics(songs) for songs in (ENGLISH + JAPANESE, (ENGLISH + JAPANESE)[::-1]))
    assert [(topic.words, set(topic.songs)) for topic in first] == [(one.words, set(one.songs)) for one in second]
    assert all(len({song.title.isascii() for song in topic.songs}) == 1 for topic in first)
    assert sum(len(topic.songs) for topic in first) == 24
    assert pick_topic(first, "2") is first[1]


def test_words_are_in_dictionary_form():
    text = "[Chorus] Oh, I don’t hear the Waves’ songs, dancin' 東京のなみだとｷﾞﾀｰが泣いていた"  # noqa: RUF001
    assert content_words(text) == ["hear", "wave", "song", "dance", "東京", "涙", "ギター", "泣く"]


def test_absent_seeds_and_songs_that_fit_nowhere_are_named(capsys):
    topics = find_topics([*ENGLISH, Song(99, "Odd", "zebra quartz")], ["Sea=wave,whale", "taxi"])
    assert pick_topic(topics, "sea") is topics[0]
    assert sum(len(topic.songs) for topic in topics) == len(ENGLISH)
    said = capsys.readouterr().err
    assert "whale" in said and "Odd (line 99)" in said
    with pytest.raises(FacedistError, match=r"no topic 3\. The topics are 1 \(Sea\); 2 \(taxi\)"):
        pick_topic(topics, "3")


@pytest.mark.parametrize(
    ("songs", "seeds", "count", "message"),
    [
        (ENGLISH[:3], [], None, "too few songs for topics: 2 topics need 4 songs .* there are 3"),
        (ENGLISH, [], 7, "7 topics need 14 songs"),
        ([Song(n, "Hum", "la la oh") for n in range(9)], [], None, "there are 0"),
        (ENGLISH, ["harbor"], None, "no seed word of 'harbor' is in the lyrics.* Did you mean harbour"),
        (ENGLISH, ["sea="], None, "no seed word"),
        (ENGLISH, ["wave,sun", "taxi,waves"], None, "wave is in two topics"),
        (ENGLISH, ["a=wave", "A=taxi"], None, "two topics are called A"),
        (ENGLISH, ["wave", "taxi", "snow"], 2, "--num-topics is 2, but --seed-words gives 3"),
    ],
)
def test_a_request_that_cannot_be_met_gets_its_cause(songs, seeds, count, message):
    with pytest.raises(FacedistError, match=message):
        find_topics(songs, seeds, count)
