"""The syllables of Mandarin, and the keys that stand for them."""

import functools
import re
import unicodedata

import numpy as np

_SPELLED = (
    "a ai an ang ao ba bai ban bang bao bei ben beng bi bian biang biao bie bin bing bo bong bu ca cai can cang cao "
    "ce cei cen ceng cha chai chan chang chao che chen cheng chi chong chou chu chua chuai chuan chuang chui chun "
    "chuo ci cong cou cu cuan cui cun cuo da dai dan dang dao de dei den deng di dia dian diao die din ding diu dong "
    "dou du duan dui dun duo e ei en eng er fa fan fang fei fen feng fiao fo fou fu ga gai gan gang gao ge gei gen "
    "geng gong gou gu gua guai guan guang gui gun guo ha hai han hang hao he hei hen heng hm hng hong hou hu hua huai "
    "huan huang hui hun huo ji jia jian jiang jiao jie jin jing jiong jiu ju juan jue jun ka kai kan kang kao ke kei "
    "ken keng kong kou ku kua kuai kuan kuang kui kun kuo la lai lan lang lao le lei len leng li lia lian liang liao "
    "lie lin ling liu lo long lou lu luan lun luo lv lve m ma mai man mang mao me mei men meng mi mian miao mie min "
    "ming miu mo mou mu n na nai nan nang nao ne nei nen neng ng ni nia nian niang niao nie nin ning niu nong nou nu "
    "nuan nun nuo nv nve o ou pa pai pan pang pao pei pen peng pi pian piao pie pin ping po pou pu qi qia qian qiang "
    "qiao qie qin qing qiong qiu qu quan que qun ran rang rao re ren reng ri rong rou ru rua ruan rui run ruo sa sai "
    "san sang sao se sen seng sha shai shan shang shao she shei shen sheng shi shou shu shua shuai shuan shuang shui "
    "shun shuo si song sou su suan sui sun suo ta tai tan tang tao te tei teng ti tian tiao tie ting tong tou tu tuan "
    "tui tun tuo wa wai wan wang wei wen weng wo wong wu xi xia xian xiang xiao xie xin xing xiong xiu xu xuan xue "
    "xun ya yan yang yao ye yi yin ying yo yong you yu yuan yue yun za zai zan zang zao ze zei zen zeng zha zhai zhan "
    "zhang zhao zhe zhei zhen zheng zhi zhong zhou zhu zhua zhuai zhuan zhuang zhui zhun zhuo zi zong zou zu zuan zui "
    "zun zuo "
)
SYLLABLES = frozenset(_SPELLED.split())
# Each stands for every syllable that begins with it. No syllable begins with i, u or v.
ABBREVIATIONS = frozenset([*"abcdefghjklmnopqrstwxyz", "zh", "ch", "sh"])
# A key's place here is its id in `pinyin_ids`, with 0 for padding. Saved models depend on this order.
KEYS = ("", *sorted(SYLLABLES | ABBREVIATIONS))
KEY_IDS = {key: number for number, key in enumerate(KEYS)}
MODES = {"full": SYLLABLES - ABBREVIATIONS, "abbreviated": ABBREVIATIONS - SYLLABLES}  # Keys unique to each mode.
SLOTS = 8  # The most characters that are typed at once.


def normalise(spelling: str) -> str:
    """Lower case and no tone marks, with ü and u: as v."""
    letters = unicodedata.normalize("NFKD", spelling).lower().replace("u:", "v")
    letters = re.sub("u[\u0300\u0301\u0304\u030c]?\u0308", "v", letters)
    return re.sub("[\u0300-\u036f]", "", letters)


def standard(key: str) -> str:
    """`lue` and `jv` as `lve` and `ju`."""
    return re.sub("^([jqxy])v", r"\1u", {"lue": "lve", "nue": "nve"}.get(key, key))


def has_vowel(syllable: str) -> bool:
    return any(letter in "aeiouv" for letter in syllable)


def initial(syllable: str) -> str:
    """zh, ch or sh, and else the first letter, also where that is a vowel."""
    return syllable[:2] if syllable[:2] in ABBREVIATIONS else syllable[:1]


@functools.cache
def styles() -> np.ndarray:
    """For each syllable's id, the ids of its three ways to be typed: in full, its initial, its first letter."""
    return np.array([[KEY_IDS[typed] for typed in (key, initial(key), key[:1])] for key in KEYS], np.int64)


def meanings(key: str) -> list[str]:
    """The syllables that `key` can stand for."""
    if key in ABBREVIATIONS:
        return [syllable for syllable in sorted(SYLLABLES) if syllable.startswith(key)]
    return [key]
