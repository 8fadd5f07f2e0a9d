"""Shuangpin: two keys for each syllable, one for its initial and one for its final."""

from typing import NamedTuple

from ..pinyin.syllables import initial


class ShuangpinLayout(NamedTuple):
    initials: str  # The keys of zh, ch and sh.
    no_initial: str  # The first key of a syllable that has no initial. If empty, it is the syllable's first letter.
    finals: str  # A final of one letter is on its own key, unless it is listed. A final may have two keys.


_ZIRANMA = (
    "q=iu w=ia,ua r=uan,er t=ue y=uai o=uo p=un s=ong,iong d=iang,uang f=en g=eng h=ang j=an k=ao l=ai "
    "z=ei x=ie c=iao v=ui b=ou n=in m=ian"
)
LAYOUTS = {
    "ziranma": ShuangpinLayout("viu", "", _ZIRANMA + " y=ing t=ve"),
    "microsoft": ShuangpinLayout("viu", "o", _ZIRANMA + " ;=ing y=v t=ve v=ve,ue"),
    "sogou": ShuangpinLayout("viu", "o", _ZIRANMA + " ;=ing y=v t=ve"),
    "xiaohe": ShuangpinLayout(
        "viu",
        "",
        "q=iu w=ei r=uan,er t=ue,ve y=un o=uo p=ie s=ong,iong d=ai f=en g=eng h=ang j=an k=ing,uai l=iang,uang "
        "z=ou x=ia,ua c=ao v=ui b=in n=iao m=ian",
    ),
    "abc": ShuangpinLayout(
        "aev",
        "o",
        "q=ei w=ian r=iu,er t=iang,uang y=ing o=uo p=uan s=ong,iong d=ia,ua f=en g=eng h=ang j=an k=ao l=ai "
        "z=iao x=ie c=in,uai b=ou n=un m=ue,ve,ui",
    ),
    "ziguang": ShuangpinLayout(
        "uai",
        "o",
        "q=ao w=en r=an t=eng y=in,uai o=uo p=ai s=ang d=ie f=ian g=iang,uang h=ong,iong j=iu,er k=ei l=uan "
        ";=ing z=ou x=ia,ua b=iao n=ue,ve,ui m=un",
    ),
}


def key_pairs(syllable: str, layout: ShuangpinLayout) -> list[str]:
    """The ways to type a syllable. Interjections without a vowel have none."""
    keys: dict[str, str] = {}
    for entry in layout.finals.split():
        keys |= {final: keys.get(final, "") + entry[0] for final in entry[2:].split(",")}
    keys = {vowel: vowel for vowel in "aeiouv"} | keys
    if syllable[0] in "aeo":
        if layout.no_initial:
            return [layout.no_initial + keys[syllable]]
        return sorted({syllable[0] + keys[syllable], *[syllable] * (len(syllable) == 2)})
    first = initial(syllable)
    final = syllable.removeprefix(first)
    finals = [final, "v"] if final == "u" and first in "jqxy" else [final]
    first = dict(zip(("zh", "ch", "sh"), layout.initials, strict=True)).get(first, first)
    return [first + key for one in finals for key in keys.get(one, "")]
