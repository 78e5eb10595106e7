"""Keeps the passwords and signatures in URLs out of all that is shown or stored."""

import re

_USER = re.compile(r"(?<=://)([^/\s:@]*:)[^/\s]+@|(?<=http://)[^/\s]+@|(?<=https://)[^/\s]+@")
_QUERY = re.compile(
    r"(?i)([?&][\w.-]*(?:sig|token|key|credential|password|secret)[\w.-]*=)[^&\s'\",]+"
)
_AZURE_KEY = re.compile(r"(?i)(\b(?:AccountKey|SharedAccessSignature)=)[^;\s'\"]+")


def hidden(text: str) -> str:
    text = _AZURE_KEY.sub(r"\1***", text)
    return _QUERY.sub(r"\1***", _USER.sub(r"\1***@", text))
