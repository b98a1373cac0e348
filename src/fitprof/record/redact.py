"""Keeps credentials out of everything that is stored, logged or printed."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

HIDDEN = "***"

# These match a key's words, in lower case and joined by underscores.
_PASSWORD = re.compile(
    r"(^|_)(pwd?|pass|passphrase|passcode|pin_code|secrets?|credentials?|creds|authorization|auth"
    r"|cookies?|signature|sig|sas|pat|jwt|bearer|webhook|(api|access|private)_keys?)(_|$)"
    r"|passw(or)?d|(secret|apikey|accesskey)s?$"
)
_KEY_OR_TOKEN = re.compile(
    r"(tokens?|(^|_)keys?)(_(id|value|str|string|\d+))?$"
    r"|(token|(^|_)key)_(read|write|ro|rw|admin|prod|dev|staging|hf|github|slack|wandb|openai)$"
)
# The field's own uses of these words.
_HARMLESS = re.compile(
    r"(^|_)(pad|eos|bos|eot|unk|sep|cls|class|mask|per|special|start|end|stop|image|video|audio"
    r"|new|max|min|num|n|next|first|last|blank|prefix|register|reg|patch|added)_tokens?(_id)?$"
    r"|(^|_)(placeholder|initializer|instance)_tokens?$|(^|_)(embedding|expr|p?rng)_keys?$"
    r"|(^|_)(image|img|label|input|output|target|text|data|monitor|metric|sort|cache|state|batch"
    r"|mask|feature|feat|loss|cond|stage|split|group|id|index|layer|meta|obs|action|reward|source"
    r"|ignore|missing|unexpected|query|audio|caption|prompt|weight|gt|pred|log|name)_keys?$"
    r"|(^|(table|row|data|dataset|index)_)primary_keys?$"
)
_NO_PASSWORD = re.compile(
    r"(^|_)(forward|backward|first|second|single|two|multi|low|high|band|per|one|grad)_pass(?=_|$)"
    r"|^pass_(at|through)|^secret_keys$"
)
# Beside one of these, a key or a token is a secret, whatever else its name says.
_OF_A_SERVICE = re.compile(
    r"(^|_)(api|access|private|master|account|subscription|licen[sc]e|signing|encrypt\w*|kms|oauth"
    r"|azure|aws|gcp|cosmos\w*)_"
)
# Base64 or hexadecimal, and too long for a name.
_RANDOM = re.compile(r"(?=.*\d)(?=.*[a-z])(?=.*[A-Z])[A-Za-z\d+/]{20,}={0,2}|[\da-fA-F]{32,}")
_PUBLISHED_SHAPES = re.compile(
    r"\b(hf_[A-Za-z0-9]{20,}|gh[opsur]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|glpat-[\w-]{16,}"
    r"|[sr]k[-_](live_|test_)?[\w-]{20,}|xox[a-z]-[\w-]{10,}|(AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}"
    r"|dapi[0-9a-f]{32}|wandb_v1_\w{20,}|pypi-[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*?(-----END [A-Z ]*-----|$)"
)
_AFTER_PREFIX = re.compile(
    r"(\b[Bb]earer\s+|\b(?:Basic|Token)\s+(?=[\w+/]*[\d=]|\w+[A-Z])"
    r"|hooks\.slack\.com/\w+/|/api/webhooks/|\.office\.com/webhook\w*/|api\.telegram\.org/bot)"
    r"""[^\s'"]+"""
)
# In a web address, digits after the colon are a port, and an @ further on is part of the path.
_USER_INFO = re.compile(
    r"(?<=://)(?:[^\s/@:]*:(?!\d+/)\S*|[^\s/]+)@"
    r"|(?<=://)(?<!http://)(?<!https://)[^\s/@:]*:\S*@"
)
_NAMED = re.compile(r"""(?<![\w.\-])(?:([\w.\-]+)['"]?\]?\s*[=:](?!//)\s*|(--[\w\-]+)\s+(?!-))""")
_STRING = r"""[bru]?(?:'[^']*'|"[^"]*")"""
_VALUE = re.compile(rf"""{_STRING}|\[[^\]]*\]|(?:Basic |Bearer )?[^\s&,;{{}}\[\]'"]+""")
_LITERAL = re.compile(_STRING)
_LEAST_KNOWN = 8  # a shorter value of a variable would be found in innocent text

_users_keys: set[str] = set()


def hide_keys(names: Iterable[str] | None) -> None:
    """Adds to the keys that count as secret in this process. A dotted name goes by its end."""
    _users_keys.update(_words(name.rpartition(".")[2]) for name in names or ())


@lru_cache(maxsize=4096)
def _words(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", key).strip("_").lower()


def is_secret(key: object, value: object = "") -> bool:
    """A word that marks a secret outweighs a harmless one. A number of `tokens` is a count."""
    if _users_keys and any(_words(part) in _users_keys for part in str(key).split(".")):
        return True
    words = _NO_PASSWORD.sub("", _words(str(key)))
    if _PASSWORD.search(words):
        return True
    counts = words.endswith("s") and re.fullmatch(r"[\d_.e]{1,12}", str(value))
    if counts or not _KEY_OR_TOKEN.search(words):
        return False
    if not _HARMLESS.search(words) or _RANDOM.fullmatch(str(value).strip("'\"")):
        return True
    return bool(_OF_A_SERVICE.search(words)) and not str(value).isdecimal()


def without_user(uri: str) -> str:
    """A URI that still works, given credentials from the environment."""
    return _hide_values(_USER_INFO.sub("", uri), _VALUE)


def _hide_values(text: str, value: re.Pattern[str]) -> str:
    pieces, done = [], 0
    for name in _NAMED.finditer(text):
        found = value.match(text, name.end()) if name.start() >= done else None
        if found and is_secret(name[1] or name[2], found[0]):
            pieces += [text[done : name.end()], HIDDEN]
            done = found.end()
    return "".join(pieces) + text[done:]


def _hide_by_look(text: str) -> str:
    for name, value in os.environ.items() if len(text) >= _LEAST_KNOWN else ():
        known = len(value) >= _LEAST_KNOWN and value in text and not value.startswith("/")
        if known and is_secret(name, value):
            text = re.sub(rf"(?<![^\W_]){re.escape(value)}(?![^\W_])", HIDDEN, text)
    text = _PUBLISHED_SHAPES.sub(HIDDEN, _USER_INFO.sub(f"{HIDDEN}@", text))
    return _AFTER_PREFIX.sub(rf"\1{HIDDEN}", text)


def redact_text(text: str) -> str:
    return _hide_values(_hide_by_look(text), _VALUE)


def redact_source(code: str) -> str:
    """In code only a literal can be a secret, so `tokens = split(text)` stays readable."""
    inside = _LITERAL.sub(lambda literal: _inside_quotes(literal[0]), _hide_by_look(code))
    return _hide_values(inside, _LITERAL)


def _inside_quotes(literal: str) -> str:
    return _hide_values(literal[:-1], _VALUE) + literal[-1]


def redact_override(override: str) -> str:
    key, equals, value = override.partition("=")
    switch = value.lower() in ("true", "false", "null", "none")
    if equals and switch:
        return override
    return f"{key}={HIDDEN}" if equals and is_secret(key, value) else redact_text(override)


def redact_command(words: Sequence[str]) -> str:
    """A command line without its secrets, also those that follow an option, as in `--token abc`."""
    shown = [
        redact_override(f"{before}={word}").partition("=")[2]
        if before.startswith("--") and "=" not in before and not word.startswith("--")
        else redact_override(word)
        for before, word in zip(["", *words], words)
    ]
    return shlex.join(shown)


def redact(value: Any) -> Any:
    """A copy of a nested configuration, without its secrets."""
    if isinstance(value, Mapping):
        return {
            key: HIDDEN if is_secret(key, item) and not _is_switch(item) else redact(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redact(item) for item in value]
    return redact_text(value) if isinstance(value, str) else value


def _is_switch(value: object) -> bool:
    return value is None or isinstance(value, bool)


def describe(error: BaseException) -> str:
    """An error in one short line, fit for a note."""
    lines = str(error).strip().splitlines()
    text = redact_text(lines[0][:2000])[:300] if lines else ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
