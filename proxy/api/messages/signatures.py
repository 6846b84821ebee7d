"""A thinking block's signature. It proves nothing, and carries the thinking that was omitted."""

import base64

_MARK = base64.b64encode(b"kvrelay1:").decode()  # no padding, so a whole signature is base64 too


def sign(omitted: str = "") -> str:
    return _MARK + base64.b64encode(omitted.encode()).decode()


def omitted_thinking(signature: str) -> str:
    """Empty for another server's signature. Raises ValueError if it is ours and was altered."""
    if not signature.startswith(_MARK):
        return ""
    return base64.b64decode(signature.removeprefix(_MARK), validate=True).decode()
