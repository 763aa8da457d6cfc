"""Masks keys, tokens and passwords: by the name that they go by, by their form, or because we were handed them."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

MASK = "***"

_SURE_NAME = re.compile(
    r"(?:secrets?|passw(?:or)?d|passphrase|credentials?|authorization|cookie|(?<![a-z])auth"
    r"|(?:api|access|private|account|wandb)_?key|(?:^|_|hf|api|auth|access)token"
    r"|(?:^|(?:db|user|admin|sql|pg|postgres|redis|smtp|proxy)_?)(?:pass|pwd)|(?:github|gitlab|gh|hf)_pat)"
    r"(?:_(?:key|base|id|value|str|read|write))*$"
)
_OF_A_MODEL = re.compile(r"(?:^|_)(?:eos|bos|pad|unk|sep|cls|mask|blank|stop|next|per|first|last)_token$|token_id$")

_GAP = r"(?:[ \t]|\x1b\[[\d;]*m)*"  # a pretty-printer colours names and values
_QUOTE = r"""\\{0,3}["']"""  # escaped, in JSON inside a string
_NAME = r"(?=[\w.-]*?(?i:secret|pass|pwd|credential|auth|cookie|key|token|_pat))[\w.-]+"
_SIGN = (
    rf"(?:{_QUOTE}\]?)?{_GAP}(?:: str(?: \| None)? =|=(?!=)|:(?!:)|\u2502|(?<= )\.{{4,}})"  # the last two: in tables
    rf"|{_QUOTE},(?= ?b?{_QUOTE})"  # in a list of arguments, a pair, or getenv() with a default
)
_LABEL = re.compile(
    rf"(?<![\w.-])(?!(?<=ward )pass)(?:(?P<name>{_NAME})(?P<sign>{_SIGN})|(?P<option>-{_NAME})[ \t]+(?=[^\s-])"
    rf"|API key provided:|wandb login(?: --relogin)? (?=\w{{20}})|login \S+ password ){_GAP}"
)
_SCHEME = r"(?:(?i:bearer|basic|token|apikey) )?"
_LITERAL = re.compile(rf"[bfru]?(?P<quote>{_QUOTE}){_SCHEME}(?P<value>(?:(?!(?P=quote))\\?.)*)")
_BARE = re.compile(rf"""{_SCHEME}(?P<value>[^\s"'\x1b]+?)(?=[,;:)\]}}`]{{0,3}}(?:[\s"'\x1b]|$)|&\w+=)""")
_COOKIES = re.compile(r"""(?P<value>[^\s;"']+(?:; [^\s;"']+)*)""")
_CODE = re.compile(
    r"(?:None|True|False|null|true|false|lambda|raise|return|(?:self|args|cfg|config)\.[a-z_.]+)(?![^\s,:)\]}])"
    r"|[A-Za-z_.]*[(\[](?:[^()\[\]\n]|[(\[][^()\[\]\n]*[)\]]){0,400}[)\]](?![^\s,.:;()\[\]}])"
)
_STRING = re.compile(r"""(["'])(.*?)\1""")
_FIGURE = re.compile(r"\d{1,5}(?:\.\d+)?")
_IDENTIFIER = re.compile(r"[A-Za-z_]+(?:\.(?:[A-Za-z_]+|\d{1,3}))*")

_START = r"(?:(?<![A-Za-z0-9])|(?<=\dm)|(?<=\\[nt])|(?<=%3D|%20))"  # an escape may end in a letter
_FORMS = re.compile(
    r"""(://[^/\s:@]*:)(?!\d+[/,])[^\s"']{1,256}(?=@)"""
    r"""|((?<!\S)(?:-u|--user)[ =]["']?[\w.@-]+:)(?!\d+(?!\S))[^\s"']+"""  # curl's
    r"""|((?i:\bbearer) )[\w.~+/=-]{16,}|((?i:[?&-]sig(?:nature)?=))[^\s"'&]+"""
    r"|(hooks\.slack\.com/services/|/api/webhooks/)[\w/-]+"
    rf"|{_START}(?:hf_(?=[a-zA-Z0-9]{{16}})|gh[oprsu]_|github_pat_|glpat-|xox[abpr]-|wandb_v1_|sk-|nvapi-|ya29\."
    r"|A[KS]IA|AIza)[\w-]{16,}"
    rf"|{_START}eyJ[\w-]{{8,}}\.[\w-]{{8,}}\.[\w-]*"
    r"|(?<![\w/+.@-])(?<!commit )(?<!commit: )[0-9a-f]{40}(?![\w/])"  # W&B's, unless it is git's
    r"|(?<![\w/+.-])(?=(?:[a-z0-9/+]{0,20}[A-Z]){10})(?=[A-Za-z/+]{0,39}\d)[A-Za-z0-9/+]{40}(?![\w/+=])"  # AWS's
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----(?:[\w+/=\s]|\\n)*(?:-----END [A-Z ]*-----)?"
)
_UNMISTAKABLE = re.compile(r"(?=.*\d)(?=.*[A-DF-Za-df-z])(?![/~.])[!#-\[\]-~]{10,}")  # no word, number or path


def scrub(text: str) -> str:
    text = _FORMS.sub(lambda form: (form[form.lastindex] if form.lastindex else "") + MASK, text)
    pieces: list[str] = []
    done = 0
    for label in _LABEL.finditer(text):
        if label.start() >= done and (found := _value_after(label)):
            start, end, masked = found
            pieces += text[done:start], masked
            done = end
    return "".join(pieces) + text[done:]


def scrub_arguments(arguments: Sequence[str]) -> list[str]:
    """Unlike in a text, it is known where each value ends."""
    return [
        argument.removesuffix(value) + MASK if (value := _given(before, argument)) else _scrub_after(before, argument)
        for before, argument in pairwise(("", *arguments))
    ]


def handed_to(arguments: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    """The secrets that a command gets, as far as they can be told from any other text. The longest come first."""
    values = {_given(before, argument, _is_sure) for before, argument in pairwise(("", *arguments))}
    values.update(value for name, value in variables.items() if _is_sure(name))
    return sorted(filter(_UNMISTAKABLE.fullmatch, values), key=len, reverse=True)


def _in_words(name: str) -> str:
    """--hfToken2 and HF_TOKEN are both hf_token."""
    return "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


def _is_sure(name: str) -> bool:
    words = _in_words(name)
    is_named = bool(_SURE_NAME.search(words)) or name.endswith(("_PASS", "_PWD", "_PAT"))
    return is_named and name != "PWD" and not _OF_A_MODEL.search(words)


def _is_telling(name: str) -> bool:
    """Any key may be a secret, though most are not."""
    return _is_sure(name) or _in_words(name).rpartition("_")[2] == "key"


def _given(before: str, argument: str, is_secret: Callable[[str], bool] = _is_telling) -> str:
    """The secret in `--token X` or `token=X`."""
    if re.fullmatch(r"-[\w.-]+", before) and is_secret(before) and not argument.startswith("--"):
        return argument
    name, _, value = argument.partition("=")
    is_script = re.fullmatch(r"-[a-z]*c", before)  # sh -c 'TOKEN=X python train.py'
    return value if re.fullmatch(r"[\w.+-]+", name) and is_secret(name) and not is_script else ""


def _scrub_after(before: str, argument: str) -> str:
    lead = f"{before} " if before in ("-u", "--user") else ""
    return scrub(lead + argument).removeprefix(lead)


def _value_after(label: re.Match[str]) -> tuple[int, int, str] | None:
    """Its span, and what takes its place. Source lines are full of keys and tokens, and should stay readable."""
    text, at, name, sign = label.string, label.end(), label["name"] or label["option"], label["sign"] or ""
    is_general = name in ("key", "token")
    if (name and not _is_telling(name)) or (is_general and sign.endswith(",")):
        return None
    if literal := _LITERAL.match(text, at):
        return (*literal.span("value"), MASK) if literal["value"] else None
    if code := _CODE.match(text, at):
        is_lookup = is_general and code[0].endswith("]")
        return None if is_lookup else (*code.span(), _STRING.sub(_unless_a_variable, code[0]))
    bare = (_COOKIES if name and name.lower().endswith("cookie") else _BARE).match(text, at)
    if not bare or (is_general and _FIGURE.fullmatch(bare["value"])):
        return None
    if is_general and (name == "key" or sign == " =") and _is_plain(bare["value"]):
        return None
    return *bare.span("value"), MASK


def _is_plain(value: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(value)) and ("." in value or "_" in value or len(value) < 12)


def _unless_a_variable(string: re.Match[str]) -> str:
    return string[0] if re.fullmatch("[A-Z_]*", string[2]) else f"{string[1]}{MASK}{string[1]}"
