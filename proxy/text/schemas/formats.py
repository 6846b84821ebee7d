"""The string formats, each as a pattern whose matches the usual validators accept.

llguidance's own formats allow 29 February in any year, and addresses that no library parses.
"""

from collections.abc import Mapping
from types import MappingProxyType

_HEX = "[0-9a-fA-F]"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_MINUTE})"
_CLOCK = r"T(\d{1,5}H(\d{1,5}M(\d{1,5}S)?)?|\d{1,6}M(\d{1,5}S)?|\d{1,9}S)"
_PERIOD = r"(\d{1,4}Y(\d{1,4}M(\d{1,5}D)?)?|\d{1,4}M(\d{1,5}D)?|\d{1,5}D)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"
_HYPHENATED = "(-[a-zA-Z0-9]{1,18}){1,2}|(-[a-zA-Z0-9]{1,9}){3}|(-[a-zA-Z0-9]{1,6}){4,5}"
_LABEL = f"([a-zA-Z0-9]{{1,63}}|[a-zA-Z0-9]{{1,21}}({_HYPHENATED}))"
_DOMAIN = rf"({_LABEL}\.)+[a-zA-Z]{{2,24}}"
_HOST = rf"({_DOMAIN}|[a-zA-Z][a-zA-Z0-9]{{0,20}}({_HYPHENATED})?)"
_DOTTED = r"[\w+-]{1,24}([.'][\w+-]{1,19}){1,2}|[\w+-]{1,12}([.'][\w+-]{1,12}){3,4}"
_EMAIL = rf"([\w+-]{{1,64}}|{_DOTTED})@{_DOMAIN}"

_PORT = r"([1-9]\d{0,3}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
_URI_CHAR = rf"([\w.~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_URI_TAIL = rf"(\?({_URI_CHAR}|[/?])*)?(#({_URI_CHAR}|[/?])*)?"
_PATH = f"(/{_URI_CHAR}*)*{_URI_TAIL}"
_SERVER = rf"://([\w.~-]+(:[\w.~-]+)?@)?({_HOST}|{_IPV4})(:{_PORT})?{_PATH}"
_URI = rf"([a-z][a-z0-9+]*{_SERVER}|(file:///|(mailto|urn|tel|data):){_URI_CHAR}+{_PATH})"
_URI_REFERENCE = rf"({_URI}|[\w.~-]*(/{_URI_CHAR}+)*/?{_URI_TAIL})"
_POINTER = "(/([^/~]|~[01])*)*"

_REGEX_ESCAPE = r"\\[dDwWsS.*+?()\[\]{}|^$\\/]"
_REGEX_CLASS = rf"\[\^?(a-z|A-Z|0-9|a-f|A-F|1-9|[\w .,:;@%+*/=!?#]|{_REGEX_ESCAPE})+-?\]"
_REGEX_ATOM = rf"([\w .,:;@%/=!#<>'\"-]|{_REGEX_ESCAPE}|{_REGEX_CLASS})"
_REGEX_COUNT = r"([*+?]\??|\{\d\d?,?\}|\{[01],[1-9]\d?\}|\{\d,[1-9]\d\})?"
_REGEX_RUN = rf"({_REGEX_ATOM}{_REGEX_COUNT}|\|)*"
_REGEX = rf"\^?{_REGEX_RUN}(\((\?:)?{_REGEX_RUN}\){_REGEX_COUNT}{_REGEX_RUN})*\$?"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


def _ipv6() -> str:
    heads = [":".join([_GROUP] * count) for count in range(8)]
    short = (f"{head}::{_groups(7 - count)}" for count, head in enumerate(heads))
    return f"(({_GROUP}:){{7}}{_GROUP}|{'|'.join(short)})"


def _ipv4_network() -> str:
    """The bits after the prefix are zero."""
    options = [f"{_IPV4}/32"]
    for whole, bits in (divmod(prefix, 8) for prefix in range(32)):
        octets = "|".join(map(str, range(0, 256, 256 >> bits)))
        zeros = r"\.0" * (3 - whole)
        options.append(rf"({_OCTET}\.){{{whole}}}({octets}){zeros}/{whole * 8 + bits}")
    return f"({'|'.join(options)})"


def _ipv6_network() -> str:
    """Prefixes of whole groups."""
    return f"({'|'.join(f'{_groups(n)}::/{16 * n}' for n in range(8))}|{_ipv6()}/128)"


def _base64(last_two: str) -> str:
    char = f"[A-Za-z0-9{last_two}]"
    return f"({char}{{4}})*({char}[AQgw]==|{char}{{2}}[AEIMQUYcgkosw048]=)?"


_IPV4_INTERFACE = rf"{_IPV4}/([12]?\d|3[0-2])"
_IPV6_INTERFACE = rf"{_ipv6()}/([1-9]?\d|1[01]\d|12[0-8])"

# pydantic's HttpUrl is a `uri` of exactly these lengths; its schema has no other sign of that.
HTTP_URL_LENGTHS = (1, 2083)
HTTP_URL = f"https?{_SERVER}"

# A pattern may ask for any scheme or host, and llguidance gives up on a large intersection.
BESIDE_A_PATTERN: Mapping[str, str] = MappingProxyType(
    {
        "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_CHAR}*{_PATH}",
        "email": r"[\w.!#$%&'*+/=?^`{|}~-]+@[a-zA-Z0-9.-]+",
    }
)

_LONG_TIME = _TIME.replace("{1,9}", "+")
_LONG_CLOCK = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_PLAIN_HOST = r"[a-z0-9]{1,20}(\.[a-z0-9]{1,20})*"

# The shortest text of the usual pattern, the longest that llguidance is sure to find in it, and a
# pattern for lengths outside those.
AT_ODD_LENGTHS: Mapping[str, tuple[int, int, str]] = MappingProxyType(
    {
        "time": (0, 24, _LONG_TIME),
        "date-time": (0, 35, f"{_DATE}T{_LONG_TIME}"),
        "duration": (0, 20, rf"P(\d+D({_LONG_CLOCK})?|{_LONG_CLOCK})"),
        **dict.fromkeys(("email", "idn-email"), (6, 36, f"[a-z0-9]{{1,64}}@{_PLAIN_HOST}")),
        **dict.fromkeys(("hostname", "idn-hostname"), (0, 40, _PLAIN_HOST)),
        "uri": (5, 90, BESIDE_A_PATTERN["uri"]),
    }
)

MAX_LENGTHS: Mapping[str, int] = MappingProxyType(
    dict.fromkeys(("hostname", "idn-hostname", "email", "idn-email"), 253)
)

ENCODINGS = ("base64", "base64url", "byte")

# Formats that rule texts out, and whose texts no pattern describes.
UNENFORCEABLE = frozenset({"json-string", "jwt"})

PATTERNS: Mapping[str, str] = MappingProxyType(
    {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}T{_TIME}",
        "duration": rf"P({_PERIOD}({_CLOCK})?|{_CLOCK}|\d{{1,4}}W)",
        **dict.fromkeys(("email", "idn-email"), _EMAIL),
        "name-email": f"([a-zA-Z]+( [a-zA-Z]+)* <{_EMAIL}>|{_EMAIL})",
        **dict.fromkeys(("hostname", "idn-hostname"), _HOST),
        **dict.fromkeys(("uri", "iri", "url", "multi-host-uri"), _URI),
        **dict.fromkeys(("uri-reference", "iri-reference"), _URI_REFERENCE),
        "uri-template": rf"([\w.~!$&()*+,;=:@/?#-]|%{_HEX}{{2}}|\{{[+#./;?&]?\w+(,\w+)*\*?\}})*",
        "json-pointer": _POINTER,
        "relative-json-pointer": rf"(0|[1-9]{{1,3}})(#|{_POINTER})",
        "regex": _REGEX,
        "uuid": _uuid(),
        **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
        "ipv4": _IPV4,
        "ipv6": _ipv6(),
        "ipvanyaddress": f"({_IPV4}|{_ipv6()})",
        "ipv4interface": _IPV4_INTERFACE,
        "ipv6interface": _IPV6_INTERFACE,
        "ipvanyinterface": f"({_IPV4_INTERFACE}|{_IPV6_INTERFACE})",
        "ipv4network": _ipv4_network(),
        "ipv6network": _ipv6_network(),
        "ipvanynetwork": f"({_ipv4_network()}|{_ipv6_network()})",
        **dict.fromkeys(("base64", "byte"), _base64("+/")),
        "base64url": _base64("_-"),
        "fraction": r"-?\d+(/[1-9]\d*|\.\d+)?",
    }
)
