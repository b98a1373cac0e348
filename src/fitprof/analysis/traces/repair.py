"""Repairs the invalid JSON that some versions of torch's exporter write.

That is unescaped Windows paths and quotes, control characters, `nan` and `inf`, missing values,
and numbers in hexadecimal or with separators.
"""

import re

_CONTROLS_TO_SPACES = bytes.maketrans(bytes(range(32)), b" " * 32)
# A name with source code in it, whose quotes were not escaped. Kineto writes the pid next.
_NAME = re.compile(rb'(?<="name": ")((?:(?!"(?:ph|args|ts)":).){1,2000}?)(?=",\s*"pid":)')
_OTHER_KEY = re.compile(rb'",\s*"\w+":')
_BARE_QUOTE = re.compile(rb'(?<!\\)"')
_VALID_ESCAPE = re.compile(rb'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})')
_TOKEN = re.compile(
    rb'(?P<string>"[^"\\]*(?:\\.[^"\\]*)*")'
    rb'|(?P<cut>".*)'  # a block may end inside a string
    rb"|(?P<unknown>[-+]?(?:(?i:nan(?:\(\w*\))?|inf(?:inity)?)|1\.#[A-Z]+\d*)|N/A|None)"
    rb"|(?P<empty>:(?=\s*[,}]))"
    rb"|(?P<grouped>:\s*\d{1,3}(?:,\d{3})+)"  # by the locale
    rb"|(?P<hexadecimal>0x[0-9a-fA-F]+)"
    rb"|(?P<last_comma>,(?=\s*[\]}]))"
)


def repair(data: bytes) -> bytes:
    data = data.translate(_CONTROLS_TO_SPACES).decode(errors="replace").encode()
    data = re.sub(rb'(?<=[,\s])tid":', b'"tid":', data)  # as torch 1.4 wrote it
    return _TOKEN.sub(_repaired, _NAME.sub(_quoted, data))


def _quoted(name: re.Match[bytes]) -> bytes:
    return name[0] if _OTHER_KEY.search(name[0]) else _BARE_QUOTE.sub(b"'", name[0])


def _repaired(token: re.Match[bytes]) -> bytes:
    text = token[0]
    match token.lastgroup:
        case "string" if b"\\" in _VALID_ESCAPE.sub(b"", text):  # a Windows path: none is an escape
            return b'"' + text[1:-1].replace(b"\\", b"\\\\").replace(b'"', b'\\"') + b'"'
        case "cut":
            return b'"'
        case "unknown":
            return b"null"
        case "empty":
            return b":null"
        case "grouped":
            return text.replace(b",", b"")
        case "hexadecimal":
            return b"%d" % int(text, 16)
        case "last_comma":
            return b""
    return text
