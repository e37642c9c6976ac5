"""The words that say what a song is about, in dictionary form. One song may mix English and Japanese."""

import re
import unicodedata
from functools import cache, lru_cache
from typing import Any

_JAPANESE = "々〆ぁ-ゖゝゞァ-ヺー-ヾ㐀-鿿"
_PIECE = re.compile(rf"([{_JAPANESE}]{{1,1000}})|([^\W\d_{_JAPANESE}]+(?:'[a-z]*)?)")
_CONTENT_CLASSES = {"名詞", "動詞", "形容詞", "形状詞"}  # nouns, verbs and both kinds of adjective
_EMPTY_SUBCLASSES = {"数詞", "非自立可能", "助動詞語幹"}  # numerals, and words that mostly serve as auxiliaries
# Published lists are made for search engines, and drop `home`, `alone`, `young` and `world`.
_STOP_WORDS = frozenset(
    """
    about above across after again against ain all almost along already also although always am among an and another
    any anything are around as at away back be because before behind below beneath beside between beyond both but by
    can cannot cause come could did do down during each either else enough even ever every everybody everyone
    everything for from get give go gonna gotta have he her here hers herself him himself his how if in inside into
    is it its itself just keep know let like make many may maybe me might mine more most much must my myself neither
    never no nobody none nor not nothing now of off on once one only onto or other our ours ourselves out outside over
    own put really same say see shall she should since so some somebody someone something still such take tell than
    that the their theirs them themselves then there these they thing this those though through til till to too toward
    towards under until up upon us very wanna want was way we well were what when where whether which while who whom
    whose why will with within without would yes yet you your yours yourself
    ah aah da em ha hey hm hmm huh la mm mmm na oh ooh oooh uh whoa woah woo ya yeah yo
    chorus hook intro outro pre refrain repeat verse
    事 物 為 所 時 中 侭 訳 筈 言う 思う 有る 居る 成る 為る こんな そんな あんな どんな
    """.split()  # noqa: SIM905
)
_SECTION_MARK = re.compile(r"\[[^\[\]]{0,60}\]")  # such as [Verse 2: Singer]


def content_words(text: str) -> list[str]:
    text = _SECTION_MARK.sub(" ", unicodedata.normalize("NFKC", text)).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    pieces = _PIECE.findall(text.lower())
    return [word for japanese, other in pieces for word in (_japanese(japanese) if japanese else _english(other))]


@cache
def _english(word: str) -> tuple[str, ...]:
    import simplemma

    if word.endswith("n't"):
        return ()
    word = word.removesuffix("'") + "g" if word.endswith("in'") else word.partition("'")[0]
    if len(word) < 2 or word in _STOP_WORDS:
        return ()
    lemma = simplemma.lemmatize(word, "en").lower()
    return () if lemma in _STOP_WORDS else (lemma,)


@lru_cache(1024)  # choruses repeat
def _japanese(phrase: str) -> tuple[str, ...]:
    words = []
    for token in _mecab()(phrase):
        feature = token.feature
        if feature.pos1 in _CONTENT_CLASSES and feature.pos2 not in _EMPTY_SUBCLASSES:
            # UniDic's lemma joins spellings, but gives a name as its sound and a loan word with its source.
            is_plain = feature.lemma and feature.pos2 != "固有名詞"
            words.append(feature.lemma.partition("-")[0] if is_plain else token.surface)
    return tuple(word for word in words if word not in _STOP_WORDS)


@cache
def _mecab() -> Any:
    import fugashi
    import unidic_lite

    # Unless told, fugashi prefers the package `unidic`, which is installed without its dictionary.
    return fugashi.Tagger(f'-r "{unidic_lite.DICDIR}/mecabrc" -d "{unidic_lite.DICDIR}"')
