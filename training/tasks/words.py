"""What the metrics count as a word. In a script without spaces, each character is one."""

import regex

_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
UNSPACED = regex.compile(f"[{_SCRIPTS}]")
WORD = regex.compile(rf"(?V1)[{_SCRIPTS}]\p{{M}}*|[[\p{{L}}\p{{N}}\p{{M}}]--[{_SCRIPTS}]]+")
