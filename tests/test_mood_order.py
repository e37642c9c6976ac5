import random

from facedist.apps.mood.order import follow, rise
from facedist.apps.mood.songs import Song

HUNDREDTHS = [n / 100 for n in range(101)]


def play(sentiments, negativities, length):
    songs = {Song(n, str(n), ""): sentiment for n, sentiment in enumerate(sentiments)}
    readings = iter(negativities[1:])
    return list(follow(songs, negativities[0], length, lambda _: next(readings, None)))


def levels(*arguments):
    return [entry.sentiment for entry in play(*arguments)]


def test_it_starts_at_the_mood_and_rises_in_even_steps():
    assert levels(HUNDREDTHS, [0.8], 5) == [0.2, 0.4, 0.6, 0.8, 1.0]
    assert levels(HUNDREDTHS, [0.8], 1) == [0.2]


def test_a_smile_fills_the_playlist_from_within_its_noise_but_a_stated_mood_is_exact():
    songs = {Song(n, str(n), ""): sentiment for n, sentiment in enumerate(HUNDREDTHS)}
    assert [entry.sentiment for entry in follow(songs, 0.01, 5)] == [0.99, 1.0]
    assert levels(HUNDREDTHS, [0.01], 5) == [0.96, 0.97, 0.98, 0.99, 1.0]
    assert levels(HUNDREDTHS, [0.01], 50) == HUNDREDTHS[89:]
    assert levels(HUNDREDTHS, [0.8, 0], 4) == [0.2, 0.98, 0.99, 1.0]
    assert levels([0.3, 0.75, 0.78, 0.8], [0], 5) == [0.75, 0.78, 0.8]
    assert levels([0.1, 0.1, 0.2, 0.2, 0.3, 0.9], [0], 5) == [0.9]


def test_any_library_rises_from_its_nearest_song_to_its_best():
    chance = random.Random(0)
    for _ in range(500):
        values = sorted(round(chance.random(), chance.choice([1, 3])) for _ in range(chance.randint(1, 30)))
        mood, length = chance.random(), chance.randint(2, 15)
        places = rise(values, mood, length)
        nearest = min(values, key=lambda value: abs(value - mood))
        assert places == sorted(set(places)) and len(places) <= length
        assert values[places[-1]] == values[-1]
        assert values[places[0]] == nearest
        assert len(places) == min(length, sum(value >= nearest for value in values))


def test_sentiment_never_falls_unless_the_listener_darkens():
    chance = random.Random(0)
    for _ in range(500):
        values = [round(chance.betavariate(0.3, 0.3), 2) for _ in range(chance.randint(1, 30))]
        played = levels(values, sorted((chance.random() for _ in range(chance.randint(1, 8))), reverse=True), 8)
        assert played == sorted(played)


def test_equal_scores_come_in_one_order_however_the_table_is_sorted():
    songs = [Song(n, "Same", lyrics, file=file) for n, (lyrics, file) in enumerate(["ax", "ay", "bx"])]
    for table in (songs, songs[::-1]):
        assert [entry.song for entry in follow(dict.fromkeys(table, 0.5), 1, 3, lambda _: None)] == songs


def test_a_steady_or_absent_face_changes_nothing():
    assert levels(HUNDREDTHS, [0.8, 0.85, None, 0.75, 0.8], 5) == levels(HUNDREDTHS, [0.8], 5)


def test_a_listener_who_brightens_is_met_and_one_who_darkens_is_waited_for():
    assert levels(HUNDREDTHS, [0.8, 0.3], 5) == [0.2, 0.7, 0.8, 0.9, 1.0]
    assert levels(HUNDREDTHS, [0.4, 0.4, 0.8], 5)[:4] == [0.6, 0.7, 0.4, 0.69]


def test_a_playlist_at_its_top_goes_on_only_for_a_listener_who_darkens():
    assert levels([0.2, 0.5, 0.9], [0.1, 0.8], 5) == [0.9, 0.2, 0.5]
    assert levels([0.2, 0.5, 0.9], [0.2, 0.25], 5) == levels([0.2, 0.5, 0.9], [0.2, 0], 5) == [0.9]


def test_no_song_is_repeated_however_the_mood_swings():
    chance = random.Random(0)
    for _ in range(200):
        values, length = [chance.random() for _ in range(chance.randint(1, 12))], chance.randint(1, 12)
        entries = play(values, [chance.random() for _ in range(12)], length)
        assert 0 < len({entry.song for entry in entries}) == len(entries) <= length
