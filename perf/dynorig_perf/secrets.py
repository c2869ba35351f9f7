"""Hides credentials in whatever is stored or shown. The download Job imports this, so it needs only Python 3.10.

A credential is known by its value, by its form, or by the name of the variable, flag or field that holds it.
"""

import functools
import json
import os
import re
from collections.abc import Callable
from typing import Any

HIDDEN = "[hidden]"
SECRET_PREFIX = "DYNORIG_SECRET_"
"""The variables of the user's environment that fill the stack's Secret for workers."""
SHORTEST_KEY = 8
"""A shorter key, such as `EMPTY` or `1`, is a placeholder, and removing it would garble other text."""

# Long or mixed enough not to match names such as hf_transfer and hf_quant_config.
HF_TOKEN = re.compile(r"hf_(?:[A-Za-z0-9]{16}|(?=[a-z_]{0,64}[A-Z0-9])\w{10})[\w-]*")
IN_URL = re.compile(
    r"(?<=://)(?!\[hidden\]@)[^/\s@\"]{1,2048}(?=@(?!sha256:))"
    r"|(?<=[?&])[\w-]{0,32}(?:token|key|secret|password|signature|sig|credential|auth)=(?!\[hidden\])[^&\s\"'\\]+",
    re.IGNORECASE,
)
_KNOWN_FORMS = re.compile(
    r"(?<![\w/.-])(?:(?:sk|nvapi|glpat|xox[abp])-(?!(?:[a-z]{1,12}-){2,9}[a-z]{1,12}(?![\w-]))[\w-]{20,}(?![\w/-])"
    r"|(?:gh[pousr]|github_pat)_\w{20,}"
    r"|A[KS]IA[A-Z0-9]{16}\b|AIza[\w-]{35}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,})"
    r"|(?<=://hooks\.slack\.com/services/)[\w/]{20,}"
    r"|(?<=\b[Bb]earer )(?![a-z]+\b(?!-))[\w.~+/=-]{8,}"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[\w\s+/=\\:,]*(?:-----END [A-Z ]{0,20}PRIVATE KEY-----)?"
)
_CURL_LOGIN = re.compile(
    r"(\bcurl\s(?:[^\n;|&]|\\\n){0,1000}?(?<=\s)(?:-[a-zA-Z]{0,8}u\s*|--user\s+)[\"']?[\w.@$-]{0,200}:)"
    r"(?![$<]|\[hidden\])[^\s\"'\\;]+"
)
_NAMED = re.compile(
    r"(?<![\w.-])(?:(?P<name>[\w.-]{3,200})\\?[\"']?(?P<sign>=|: +|(?<=[\"']):)|(?P<flag>--[\w.-]{3,200})\s+(?:\\\s+)?)"
)
_VALUE = re.compile(
    r"(?:\\?\"(?P<double>[^\"\n]*?)\\?\"|'(?P<single>[^'\n]*)'"
    r"|(?:(?:Bearer|Basic|Token) )?(?P<bare>[^\s\"'`\\]{0,4096}[^\s\"'`\\,;.)}]))"
)
_PROSE = re.compile(r"[A-Za-z][a-z]*[,.]? +[\w`'\"$]")
_NOT_A_VALUE = re.compile(
    r"(?:(?:Bearer|Basic|Token) )?(?:\$[({A-Z_].*|<.*>|\[(?:hidden|secret|key)\].*)|--[\w.-]+(?:=.*)?|[{\[|>]\W*"
    r"|(?i:true|false|none|null|empty)|[.~]?/[a-z0-9_.-]+/[\w./-]*|[.~]?/[\w-]+\.\w+"
)
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_LONG_WORD = re.compile(r'\\u[0-9a-fA-F]{4}|\\.|"model": ?"[^"]*"|(?P<word>[\w+/-]{16,}={0,2})', re.ASCII)
"""It steps over an escape, so that JSON stays whole, and over the model's name, which the verdict compares."""
_PASSWORDS = {"password", "passwd", "passphrase"}
_CREDENTIALS = {"apikey", "authtoken", "authorization", "credential", "credentials", "cookie", *_PASSWORDS}
_SECRET_KEYS = {"api", "access", "secret", "private", "auth", "license", "account", "subscription", "master", "signing"}
_OTHER_KEYS = {"config", "cache", "public", "sort", "routing", "partition", "label", "topology", "hash", "prefix"}
_MODEL_TOKENS = {"bos", "eos", "pad", "unk", "sep", "cls", "mask", "stop", "start", "end", "image", "per", "first"}
_SECRET_NAMES = ("pullSecret", "envFromSecret", "secretEnv")
"""Their values are the names of Secrets."""
_SHORTEST_GUESS = 16
"""A variable that dynorig does not use may hold a common word, such as a passphrase of `benchmark`."""

_remembered: set[str] = set()


def remember(secret: str) -> None:
    """Makes `redact` hide this value from now on, whatever its form."""
    if len(secret) >= SHORTEST_KEY:
        _remembered.add(secret)


def redact(text: str) -> str:
    """Returns a message or a log with each credential replaced by `HIDDEN`."""
    return _redactor()(text)


def redact_tree(tree: Any) -> Any:
    """Returns a copy of JSON-like data with each credential replaced by `HIDDEN`. Never deploy the copy."""
    return _hide_in(tree, "", _redactor())


def redact_reply(text: str) -> str:
    """Like `redact`, for what a server sent: JSON stays JSON, and a text with no credential stays as it is."""
    try:
        tree = json.loads(text)
        shown = redact_tree(tree)
    except (ValueError, RecursionError):
        return redact(text)
    return text if shown == tree else json.dumps(shown)


def redact_error(text: str) -> str:
    """Like `redact_reply`, and also hides each word that looks random.

    A worker's error may quote a credential that has no name, no known form, and is not in this process.
    """
    return _LONG_WORD.sub(lambda found: HIDDEN if _looks_random(found["word"] or "") else found[0], redact_reply(text))


def redact_written(tree: Any) -> Any:
    """Like `redact_tree`, but by forms and names alone, so that the answer is the same in every environment."""
    return _hide_in(tree, "", _by_form_and_name)


def redact_file(name: str, content: bytes) -> bytes:
    """Hides this process's credentials in a log, JSON or JSON Lines file of a Job, which did not know them."""
    spellings = [form.encode(errors="replace") for each in _known() for form in (each, json.dumps(each)[1:-1])]
    if not name.endswith((".log", ".json", ".jsonl")) or not any(form in content for form in spellings):
        return content
    parts = [content] if name.endswith(".json") else content.split(b"\n")
    return b"\n".join(
        redact_reply(part.decode(errors="replace")).encode() if any(form in part for form in spellings) else part
        for part in parts
    )


def _known() -> list[str]:
    """The credentials that this process holds, longest first."""
    known = set(_remembered)
    for name, value in os.environ.items():
        ours = name in ("HF_TOKEN", "OPENAI_API_KEY") or name.startswith(SECRET_PREFIX)
        if len(value := value.strip()) >= (SHORTEST_KEY if ours else _SHORTEST_GUESS) and (ours or _holds(name, value)):
            known.add(value)
    return sorted(known, key=len, reverse=True)


def _redactor() -> Callable[[str], str]:
    longest_first = _known()

    def hide(text: str) -> str:
        for secret in longest_first:
            text = text.replace(secret, HIDDEN)
        return _by_form_and_name(text)

    return hide


def _hide_in(node: Any, name: str, hide: Callable[[str], str]) -> Any:
    if isinstance(node, dict):
        variable = node.get("name") if isinstance(node.get("name"), str) else "value"
        names = {key: f"{name}.{key}" if name.endswith("secretEnv") else str(key) for key in node} | {"value": variable}
        return {
            hide(key) if isinstance(key, str) else key: _hide_in(value, str(names[key]), hide)
            for key, value in node.items()
        }
    if isinstance(node, list | tuple):
        flags = [item if isinstance(item, str) and re.fullmatch(r"--[\w.-]+", item) else name for item in node]
        return [_hide_in(item, before, hide) for item, before in zip(node, [name, *flags], strict=False)]
    if isinstance(node, str | int) and _holds(name, str(node)):
        return HIDDEN
    return hide(node) if isinstance(node, str) else node


def _by_form_and_name(text: str) -> str:
    text = IN_URL.sub(lambda found: _parameter(found[0], text[found.end() : found.end() + 1]) + HIDDEN, text)
    text = _KNOWN_FORMS.sub(HIDDEN, HF_TOKEN.sub(HIDDEN, text))
    text = _CURL_LOGIN.sub(rf"\1{HIDDEN}", text)
    parts, done = [], 0
    for named in _NAMED.finditer(text):
        name = named["name"] or named["flag"]
        if named.start() < done or not _is_secret_name(name) or not (value := _VALUE.match(text, named.end())):
            continue
        group = str(value.lastgroup)
        is_prose = group == "bare" and named["sign"] != "=" and _PROSE.match(text, value.start(group))
        if _holds(name, value[group]) and not is_prose:
            parts += [text[done : value.start(group)], HIDDEN]
            done = value.end(group)
    return "".join([*parts, text[done:]])


def _looks_random(word: str) -> bool:
    """Whether a long stretch has many digits among its letters, or changes case or kind more often than a name does."""
    for stretch in re.findall(r"[A-Za-z0-9]{12,}", word):
        digits, pieces = sum(map(str.isdigit, stretch)), len(re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", stretch))
        if len(stretch) - digits > 1 and (digits > 3 or pieces * 3 > len(stretch)):
            return True
    return False


def _parameter(found: str, following: str) -> str:
    """The part of a credential in a URL that stays: a query parameter's name, and nothing of a user and password."""
    return "" if following == "@" else f"{found.partition('=')[0]}="


def _holds(name: str, value: str) -> bool:
    """Whether `value` is a credential, and not a switch, a count, a path or a reference to a variable."""
    if not _is_secret_name(name) or _NOT_A_VALUE.fullmatch(value):
        return False
    return len(value) >= (1 if name.lower().endswith(tuple(_PASSWORDS)) else SHORTEST_KEY)


@functools.lru_cache(maxsize=4096)
def _is_secret_name(name: str) -> bool:
    """The last words decide, so `AUTH_TOKEN` is one, and `max_num_tokens`, `tokenizer` and `api-key-file` are not."""
    if name == "--secret" or any(each in name for each in _SECRET_NAMES):
        return False
    own = name.rpartition(".")[2]
    *_, before, last = ["", "", *(word.lower() for word in _WORDS.findall(own.removesuffix("_ID")))]
    if own.isupper() and (last.endswith(tuple(_PASSWORDS)) or last == "sshpass" or (last == "pwd" and before)):
        return True  # PGPASSWORD and MYSQL_PWD, but not the shell's PWD.
    if last == "key":
        return before in _SECRET_KEYS or (own.isupper() and before not in ("", *_OTHER_KEYS))
    if last == "token":
        return before not in _MODEL_TOKENS and not own.endswith("_ID")
    if last == "secret":
        return not own.endswith("_ID")
    return last in _CREDENTIALS or (own.isupper() and last in ("pass", "pat", "auth", "headers") and bool(before))
