"""Finds the final answer in a text, however it writes symbols, separators, currencies, units and choices.

math-verify's own search ranks patterns, so it can take an early box over a later `####`, and one answer out of a
hedge. Here the last marked answer counts, together with those that are offered beside it.
"""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction

_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SCALE = "|".join(_SCALES)

_SEPARATOR = r"(?:,\\!\ ?|\{,\}|\\,|[,\ ])"
NUMBER = rf"(?:(?:[1-9]\d{{0,2}}(?:{_SEPARATOR}\d{{3}})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{{1,3}}(?!\d))?"

_BOX = r"\\(?:boxed|fbox)"
_INSIDE = rf"(?:(?!{_BOX}).){{1,1000}}?"
_COMMAND = r"\\(?!boxed|fbox|q?quad|text\s*\{\s*(?:or|and)\b)[a-zA-Z]+"
_BRACKETED = rf"[(\[](?:{_COMMAND}|(?![a-zA-Z]{{2}}|\\)[^()\[\]\n]){{1,200}}+[)\]]"
_LETTER = r"(?<![a-zA-Z'])(?:pi|[a-zA-Z])(?![a-zA-Z'])"


def without_reasoning(response: str, answer_text: str | None = None, opened: bool = False) -> str:
    """The answer that a run found in the model's own format, or else what follows the last closed `<think>` block.

    `opened` says that the prompt ends with `<think>`.
    """
    if answer_text is not None and answer_text != response:
        return answer_text
    answer = ("<think>" * opened + response).rpartition("</think>")[2]
    return "" if "<think>" in answer else answer


BRACED = r"\{(?:\\.|[^{}\\])*+\}"
for _ in range(8):
    BRACED = rf"\{{(?:\\.|[^{{}}\\]|{BRACED})*+\}}"

_SYMBOLS = str.maketrans(
    dict.fromkeys("−–", "-")
    | dict.fromkeys("€£¥₹¢`\r", "")
    | dict.fromkeys("×·⋅", "*")
    | {
        "∶": ":",
        "。": ". ",
        "÷": "/",
        "⁄": "/",
        "≈": "=",
        "°": r"^\circ",
        "π": r"\pi ",
        "∞": r"\infty ",
        "√": r"\sqrt ",
        "∛": r"\sqrt[3] ",
    }
    | {"±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "∪": r"\cup ", "∈": r"\in "}
)
# Unicode's normal form turns these into plain digits, which would join the number before them.
_SMALL_DIGITS = {"[⁺⁻]?[⁰¹²³⁴-⁹]+": r"^{\g<0>}", "[₀-₉]+": r"_{\g<0>}", " ?([¼-¾⅐-⅞])": r" \1"}
_RESPELLINGS = {
    r"(?<=[\w)])\*\*(?=-?[\d(])": "^",
    r"\*\*|__": "",
    r"\\math(?:bin|rel)\{:\}|\\colon\b": ":",
    r"\\textcircled\{([A-J])\}": r"(\1)",
    r"\^(?:(-\d+)|\((-?\d+)\))": r"^{\1\2}",
    r"(?<=\d) ?[xX] ?(?=10\^)": "*",
    r"\b(?:[Nn]egative|[Mm]inus) (?=\$?\d)": "-",
    r"(?<=\d) and a half\b": " 1/2",
    r"(?<=\d) (\d+)/(\d+)": r"\\frac{\1}{\2}",
    r"\\?(sqrt(?:\[\d\])?) ?(?:(\d+(?:\.\d+)?)|\(([^()]*)\))": r"\\\1{\2\3}",
}

_TEXT = r"\\(?:text(?:bf|rm|it|normal)?|mbox|math(?:rm|bf))\s*\{((?:[^{}]|\{[^{}]*\})*)\}"
_NAMES = r"(?:sqrt|(?:arc)?(?:sin|cos|tan)h?|cot|sec|csc|log|ln|exp|pi|inf|infinity)\b"
_SHORT_UNITS = r"[kcm]m|[km]g|m[lL]|ft|in|lbs?|oz|hrs?|yd|mi|sq|mph|min|sec|[ap]\.?m|[AP]M|st|nd|rd|th|\\Omega"
_EXPONENT = r"\.?(?:\^\{?-?[123]\}?)?"
_WORD = rf"(?!(?:or|and|squared|cubed|percent|{SCALE})\b)[^\W\d_]+{_EXPONENT}"
_UNIT = re.compile(
    rf"(?:(?<=[\d}}])(?: ?(?:{_SHORT_UNITS})\b| [mghsL]\b|[ /](?=[a-zA-Z]{{3}})(?!{_NAMES}){_WORD})"
    rf"|[ /]?\0 ?(?![ie]\b){_WORD}){_EXPONENT}(?:[ /\0-]+{_WORD})*+\Z"
)
_POWER_OF_TEN = r"10\^\{?([-+]?\d{1,3})\}?"
_VALUE = re.compile(rf"([-+]?) ?(?:({NUMBER})|(?=10))(?:(?(2) ?(?:\*|\\times|\\cdot) ?){_POWER_OF_TEN})? ?({SCALE})?")

LABEL = re.compile(r"[(\[]?([A-J])(?:[)\]][.:]?|[.:]| -(?= [a-zA-Z]{3}))(?: |(?=[\d\\])|\Z)")
"""What comes before the text of a choice, as in "(B) 12" or "B. Paris"."""
_ANOTHER_CHOICE = re.compile(
    r"\b[A-J]\)|(?:\A|[,;/|] ?|\b(?:or|and|maybe) )[A-J]\b(?! [a-z])|\b[A-J][.:] \w|\A[a-j](?:,? [a-j])+\Z"
)
_CHOICE = re.compile(
    r"""(?<![^ (\[,/;|&"'])(?<!\d )(?![AI] (?!or|and|is)[a-z])[A-J](?!\w|['’]\w| ?[-+*^=<>\\])|(?<=\bor )[b-h]\b"""
)
_RULED_OUT = re.compile(
    r"(?:(?:not|n't)(?: be)?|anything but|except)(?: option)? \(?[A-J]\b\)?"
    r"|\b[A-J]\)? is(?:n't| not| wrong| incorrect| false)\b"
)


def plain_symbols(text: str) -> str:
    """LaTeX for Unicode's symbols, powers, roots and mixed numbers, and no Markdown emphasis."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _replaced(text, _SMALL_DIGITS))
    return _replaced(text.translate(_SYMBOLS), _RESPELLINGS)


def _replaced(text: str, replacements: dict[str, str]) -> str:
    for pattern, replacement in replacements.items():
        text = re.sub(pattern, replacement, text)
    return text


def has_prose(text: str) -> bool:
    """Whether it has a word outside LaTeX's commands and braces."""
    word = r"[a-zA-Z]{3}|[^\W\da-zA-Z_]{2}|(?<![-+*/=\d])[a-zA-Z]{2}(?![-+*/=^])"
    return bool(re.search(rf"(?<![a-zA-Z])(?!{_NAMES})(?:{word})", re.sub(rf"\\[a-zA-Z]+|{BRACED}", " ", text)))


def as_words(answer: str) -> str | None:
    """A name or a letter, such as `\\text{New York}` or `(B)`, in lower case."""
    match = re.fullmatch(r"\(?([^\W\d_]+(?: [^\W\d]+)*)\)?", re.sub(_TEXT, r"\1", answer).strip("$. \n"))
    return match[1].casefold() if match and not re.fullmatch(_NAMES, match[1]) else None


def as_choice(answer: str) -> str | None:
    """The letter of the only choice that it names, in lower case."""
    text = bare_formula(re.sub(_TEXT, r"\1", answer))
    if label := LABEL.match(re.sub(r"\A\(?[a-j]\) ", lambda match: match[0].upper(), text)):
        return None if _ANOTHER_CHOICE.search(text[label.end() :]) else label[1].lower()
    letters = set(_CHOICE.findall(_RULED_OUT.sub("", text)))
    return letters.pop().lower() if len(letters) == 1 else None


def bare_formula(answer: str) -> str:
    """An answer without delimiters, spacing, currency and units."""
    text = re.sub(r"(?<!\\)\\[][()]|\\?\$|\\(?:begin|end)\{(?:align|equation)\w*\*?\}|\\displaystyle", "", answer)
    text = re.sub(r",\\!\s*|\{,\}", ",", text)
    text = " ".join(re.sub(r"(?<!\\)\\[ ,;:!]|~|\\q?quad", " ", text).split()).rstrip(".,;* ").lstrip("*")
    text = re.sub(
        rf"\^ ?(?:\\circ|\{{\\circ\}})(?: ?[CF]\b)?|\\degree|\^(?:\{{{_TEXT}\}}|\{{(?:st|nd|rd|th)\}})\Z", "", text
    )
    # What was set as text is marked by a NUL, which tells the unit in 2\text{k} from the variable in 2k.
    text = re.sub(_TEXT, lambda match: "\0" * match[1].strip()[:1].isalpha() + match[1].strip(), text)
    return " ".join((_UNIT.sub("", text) or text).replace("\0", " ").split())


def number_value(formula: str) -> Fraction | None:
    """The value of a plain number, such as 1,200, 1.2e3, 1.2 * 10^3 or 1.2 thousand."""
    if not (match := _VALUE.fullmatch(formula)):
        return None
    sign, digits, exponent, scale = match.groups()
    value = Fraction(sign + re.sub(_SEPARATOR, "", digits or "1"))
    return value * Fraction(f"{_SCALES.get(scale, 1)}e{exponent or 0}") if scale or exponent else value


_ATOM = rf"(?:(?:\\?\$)?-?(?<![\d.]){NUMBER}|sqrt|{_COMMAND}|(?!\{{\s*{_BOX}){BRACED}|{_BRACKETED}|{_LETTER})"
_JOINT = r"\ *[-+*/^_=<>]\ *-?|(?<=[\d}])(?::|\ :\ )(?=[\d\\])|\ +(?=\\[a-z])|(?<=[a-z]{2})\ (?=[-\d\\(])"
# Mathematics with no delimiters. It is taken whole, so that 18 is not found in 1/18 or in \sqrt{18}.
_BARE = (
    rf"(?<!\^)(?<!\^\{{)(?!\{{|(?<=\n)1[.)]\ \w)(?:(?<!\w)-)?{_ATOM}(?:(?:{_JOINT})?{_ATOM})*+"
    rf"(?:\ ?\\?%|\ percent\b|\ (?:{SCALE})\b)?"
)
_MENTION = re.compile(
    rf"""<answer>(?P<tag>(?:(?!<answer>).)*?)</answer>
    | (?<!\#)(?!(?<=[a-z]\ )\#{{4}}\ [a-z]{{2}}\D*\Z)\#\#\#\#(?!\#)
      (?:(?=[^\n]*\s*\Z)|(?=[ ]*(?:[-$\\]*{NUMBER}(?![.):]\ )|\$?\\|[A-J]\n)))(?P<hashes>[^\n]*)
    | {_BOX}\s*(?:(?P<box>{BRACED}|(?<=\s)(?![a-z]{{2}}|[aI]\ [a-z])[^\s${{]+)|(?P<unclosed>\{{(?:(?!{_BOX})[^\n])*|))
    | \$\$(?P<display>{_INSIDE})\$\$ | \\\[(?P<brackets>{_INSIDE})\\\] | \\\((?P<parentheses>{_INSIDE})\\\)
    | (?<![\\\d}}])\$(?P<inline>(?![\s,.])(?:\\\$|(?!{_BOX})[^$\n])++)(?<!\s)\$(?!\d)
    | (?P<bare>{_BARE})""",
    re.VERBOSE | re.DOTALL,
)
_MARKS = ("tag", "hashes", "box")
_CLAIM = (
    r"(?i:(?<!wrong )(?<!incorrect )\banswer (?:is|should be|must be)\b:?"
    r"(?: (?:actually|really|therefore|thus|then|indeed))?(?: option)?)\s*"
)
_ANSWER_IS = rf"""(?:{_CLAIM}|(?i:(?<!our )\banswer"?(?::| =)|\bfinal answer *\n|答案是)\s*)"""
_CLAIMS = re.compile(rf"{_CLAIM}\Z")
_ANNOUNCES = re.compile(rf"{_ANSWER_IS}\Z")
_ANNOUNCED = re.compile(rf"{_ANSWER_IS}(.+)")
_SENTENCE_END = re.compile(r"[.!?]\s|\n|\.?\Z(?<!\0)|,? (?:as|since|because)\b")
_CLAUSE = rf"(?:(?!{_BOX})[^<{{}}\n]|\{{[^{{}}]*\}}){{0,200}}?(?={_SENTENCE_END.pattern})"
_ANNOUNCED_WORDS = re.compile(rf"{_ANSWER_IS}([^\W\d]{_CLAUSE})")
_ANNOUNCED_CHOICE = re.compile(rf"{_ANSWER_IS}(['\"(\[]?(?:[A-J]\b|[b-h]\b|a(?![\w ])){_CLAUSE})")
# "Answer: 16 eggs are laid a day" and "Answer: 16 - 3 = 13" may only begin the working. A unit may follow a value.
_CLAUSE_END = rf"[^\w\n]*?(?:{_SENTENCE_END.pattern}|[,;(]|\b(?:or|and)\b)"
_ENDS_CLAUSE = re.compile(rf"(?: ?[^\W\d]+\b){{0,2}}?{_CLAUSE_END}")
# "The answer is 20 apples in all" states the result whatever words follow, unless they go on to compute with it.
_ENDS_CLAIM = re.compile(rf"(?: ?[^\W\d]+\b){{0,12}}?{_CLAUSE_END}")
_COMPUTES = re.compile(r" (?:\w+ )?(?:times (?:the|that|as)|plus|minus|divided|multiplied|(?!rather)\w+ than)\b")
_CALCULATION = re.compile(r"\d ?(?:[-+*/x]|\\times|\\cdot|\\div) ?\d[^a-z=]*=")
_DENIES = re.compile(r"(?:(?:\bnot|n't)(?: be)?|\binstead of|\brather than) \Z", re.IGNORECASE)
_DOUBTS = re.compile(r"\b(?:or|maybe|perhaps|possibly|alternatively|(?:could|might|may)(?: also)? be)\b", re.I)
# What a box holds where a reply only speaks of it: nothing, spacing, dots, or a word that stands for the answer.
_BLANK = re.compile(
    r"(?:\\[hv]?(?:phantom|space)\{[^{}]*\}|\\(?:text\w*|mathrm|boxed|underline|q?quad|[lc]?dots?|square|Box)\b"
    r"|<answer>|\b(?i:the|my|your|final|answer|here)\b|\\[ ,;:!_]|[\s{}()$.,#?_~])*+"
)
_DECORATION = re.compile(r"\\text|\\q?quad|\\[][(), ]|[${}()]|\b[a-z]\s*=")


@dataclass(frozen=True)
class _Mention:
    kind: str
    text: str
    before: str
    """The text since the mention before it."""
    final: bool
    """Whether it is marked or announced as the answer, and was not truncated."""

    @property
    def marked(self) -> bool:
        return self.final and self.kind in _MARKS


def final_answers(reply: str, gold: str, truncated: bool) -> list[str]:
    """The last marked answer or, in a reply that is finished and has none, the last number or formula."""
    # A NUL stands for the rest of a truncated reply, so that its last line and sentence have no end.
    text = plain_symbols(reply).replace("\0", "") + "\0" * truncated
    if not (words := as_words(gold)):
        return _find(text)
    # Words are answers only where the target is one: "the answer is correct" replaces no number.
    choice = bool(re.fullmatch("[a-j]", words))
    return _find((_ANNOUNCED_CHOICE if choice else _ANNOUNCED_WORDS).sub(r"<answer>\1</answer>", text), choice)


def stated_answers(target: str) -> list[str]:
    """The same for a target, where nothing is guessed: it marks its answer, or is nothing but the answer."""
    text = plain_symbols(target)
    mentions, _ = _mentions(text)
    if marks := [index for index, mention in enumerate(mentions) if mention.marked]:
        answers = _with_neighbours(mentions, marks[-1], "", False)
    else:
        answers = _ANNOUNCED.findall(text)[-1:] or [text]
    return [label[1] if (label := LABEL.match(answer)) and as_choice(answer) else answer for answer in answers]


def _find(text: str, choice: bool = False) -> list[str]:
    mentions, tail = _mentions(text)
    finals = [index for index, mention in enumerate(mentions) if mention.final]
    if text.endswith("\0"):
        return _with_neighbours(mentions, finals[-1], tail, choice) if finals else []
    if choice and not finals and as_choice(text):
        return [text]
    if not any(mention.kind in (*_MARKS, "unclosed") for mention in mentions):
        last = next(iter(_ANNOUNCED.findall(text)[-1:]), text).strip()
        if "\n" not in last and text.rstrip().endswith(last) and _is_one_answer(last):
            return [re.sub(rf"\A({NUMBER})!\Z", r"\1", last) if _ANNOUNCED.search(text) else last]  # No factorial.
    if not mentions:
        return [] if re.search(_BOX, text) else [text]
    # In "18 is the value of $n$", the answer is not n. A capital may be a choice.
    values = [index for index, mention in enumerate(mentions) if not re.fullmatch("[a-z]", mention.text)]
    return _with_neighbours(mentions, (finals or values or [len(mentions) - 1])[-1], tail, choice)


def _is_one_answer(text: str) -> bool:
    """Whether it is one word or formula, such as a matrix or a list, which has no need of a search."""
    return bool(re.fullmatch(r"[a-zA-Z]+\.?|\\\{(?:(?!\\\}).)*\\\}", text)) or not (
        has_prose(text) or re.search(r"[:$]|\. |\d \(", text)
    )


def _mentions(text: str) -> tuple[list[_Mention], str]:
    """Everything that could be an answer, and the text after the last."""
    mentions: list[_Mention] = []
    end = 0
    for match in _MENTION.finditer(text):
        kind = str(match.lastgroup)
        content, before = match[kind], text[end : match.start()]
        open_ended = kind in ("hashes", "bare") or (kind == "box" and content[0] != "{")
        content = content[1:-1] if kind == "box" and not open_ended else content
        if kind in _MARKS and _BLANK.fullmatch(content):
            continue
        substance = r"." if kind in _MARKS else r"\d|\\(?!text)" if kind == "bare" else r"\w"
        if mentions and mentions[-1].marked and _DOUBTS.search(before[-9:]):
            substance += "|[A-H]"  # A stray letter is no answer, unless it is offered as another choice.
        if not re.search(substance, content):
            continue
        final = kind in _MARKS or (kind != "unclosed" and _is_announced(match, before, mentions))
        if final and open_ended:  # "#### 1" may be the start of "#### 18".
            final = bool(_SENTENCE_END.search(text, match.end()))
        if final or not _DENIES.search(before[-15:]):
            mentions.append(_Mention(kind, "" if kind == "unclosed" else content, before, final))
        end = match.end()
    return mentions, text[end:]


def _is_announced(value: re.Match[str], before: str, earlier: list[_Mention]) -> bool:
    """Whether the words before a value give it as the result."""
    if not _ANNOUNCES.search(before) or _COMPUTES.match(value.string, value.end()):
        return False
    is_claimed = _CLAIMS.search(before)
    # A calculation may be the start of the working, but not once an answer has been given.
    if _CALCULATION.search(value[0]) and not (is_claimed and any(mention.final for mention in earlier)):
        return False
    return bool((_ENDS_CLAIM if is_claimed else _ENDS_CLAUSE).match(value.string, value.end()))


def _with_neighbours(mentions: list[_Mention], index: int, tail: str, choice: bool) -> list[str]:
    # "On day 3, 18 eggs are left" is no list.
    goes_on = bool(re.match(r" [a-zA-Z]", mentions[index + 1].before if index + 1 < len(mentions) else tail))
    first = last = index
    while first > 0 and _side_by_side(mentions[first - 1], mentions[first], goes_on):
        first -= 1
    while last + 1 < len(mentions) and _side_by_side(mentions[last], mentions[last + 1], False):
        last += 1
    return [answer for mention in mentions[first : last + 1] for answer in _contents(mention, choice)]


def _side_by_side(left: _Mention, right: _Mention, goes_on: bool) -> bool:
    gap = _DECORATION.sub("", right.before)
    if left.marked and right.marked:
        sentence = re.split(r"[.!?]\s", gap)[-1]
        return bool(re.fullmatch(r"\W*(?:and\W*)?", gap) or (len(gap) < 60 and _DOUBTS.search(sentence)))
    if re.search(r"\d.*=", left.text) and "=" in right.before + right.text:
        return False  # "2x = 36, or x = 18" is a step, and no choice.
    if len(gap) < 30 and (doubt := _DOUBTS.search(gap)):
        # "3 or more cats ate 18" is no hedge.
        return bool(re.fullmatch(r"(?:\W|or|maybe|perhaps|possibly|even|it|is|'s|be|could|might)*", gap[doubt.end() :]))
    if left.marked or right.marked:
        return False
    if re.fullmatch(r"\s*\n[- ]*", gap):  # A column of numbers.
        return bool(re.search(r"(?:\A|\n)[- ]*\Z", left.before) and re.fullmatch(f"-?{NUMBER}", left.text))
    return bool(re.fullmatch(r",? and +" if goes_on else r" *[,;]? *(?:and +)?", gap))


def _contents(mention: _Mention, choice: bool) -> list[str]:
    """A tag or a `####` line may hold a box or a sentence."""
    return _find(mention.text.replace("#", ""), choice) if mention.kind in ("tag", "hashes") else [mention.text]
