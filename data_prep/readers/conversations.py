"""A record as a conversation: a list of turns, or an instruction with its response.

A record that does not fit raises `ValueError`.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

Messages = list[dict[str, str]]
"""Each turn's `role` and `content`, as chat templates take them."""

TURNS = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "prompt", "question")
CONTEXTS = ("context", "input")
"""What goes with an instruction. In a record without one, it is the prompt."""
ANSWERS = ("response", "output", "completion", "answer")
SYSTEMS = ("system", "system_prompt")
SYSTEM, USER, ASSISTANT = "system", "user", "assistant"
_ROLES = {
    **dict.fromkeys((SYSTEM, "developer"), SYSTEM),
    **dict.fromkeys((USER, "human"), USER),
    **dict.fromkeys((ASSISTANT, "gpt", "chatgpt", "model", "bot"), ASSISTANT),
}


def messages_in(record: Mapping[str, Any]) -> Messages | None:
    """The conversation in a record's fields of the usual names. None if it has no such fields."""
    fields = {name.lower(): value for name, value in record.items() if value is not None}
    turns, prompt, context, answer, system = (
        next((fields[name] for name in names if name in fields), None)
        for names in (TURNS, PROMPTS, CONTEXTS, ANSWERS, SYSTEMS)
    )
    if turns is not None:
        if isinstance(turns, str):  # a table's cell
            with suppress(ValueError, RecursionError):
                turns = json.loads(turns)
        return conversation(turns, system=system)
    if answer is None or (prompt is None and context is None):
        return None
    return conversation(prompt, context, answer, system)


def conversation(
    prompt: Any, context: Any = None, answer: Any = None, system: Any = None
) -> Messages:
    """`prompt` and `answer` are each a text or a list of turns. Some turn is the assistant's."""
    if isinstance(prompt, dict) and all(isinstance(each, list) for each in prompt.values()):
        prompt = [  # as the `datasets` library stores a list of objects
            dict(zip(prompt, turn, strict=True)) for turn in zip(*prompt.values(), strict=True)
        ]
    if isinstance(prompt, list):
        messages = list(map(_turn, prompt))
    elif answer is None:
        raise ValueError(f"its conversation is {_shown(prompt)}, and not a list of turns")
    else:
        asked = "\n\n".join(text for text in map(_text, (prompt, context)) if text.strip())
        if not asked:
            raise ValueError("its instruction is empty")
        messages = [_message(USER, asked)]
    if isinstance(answer, list):
        messages += map(_turn, answer)
    elif answer is not None:
        messages.append(_message(ASSISTANT, _text(answer)))

    roles = [message["role"] for message in messages]
    if ASSISTANT not in roles:
        raise ValueError("no turn of it is the assistant's, so it has nothing to learn from")
    if any(m["role"] == ASSISTANT and not m["content"].strip() for m in messages):
        raise ValueError("an answer of the assistant is empty")
    if SYSTEM not in roles and _text(system).strip():
        messages.insert(0, _message(SYSTEM, _text(system)))
    return messages


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _turn(turn: Any) -> dict[str, str]:
    for who, what in (("role", "content"), ("from", "value")) if isinstance(turn, dict) else ():
        if turn.get("tool_calls") or turn.get("function_call"):
            raise ValueError("a turn calls a tool, and only text can be learnt")
        if turn.get(who) is not None and what in turn:
            role = _ROLES.get(str(turn[who]).strip().lower())
            if not role:
                known = ", ".join(_ROLES)
                raise ValueError(f"a turn has the role {_shown(turn[who])}. These work: {known}.")
            return _message(role, _text(turn[what]))
    raise ValueError(f"a turn is {_shown(turn)}. It needs role and content, or from and value.")


def _text(content: Any) -> str:
    """A message may be a list of parts."""
    if isinstance(content, list):
        return "".join(map(_text, content))
    if isinstance(content, dict) and isinstance(content.get("text"), str):
        return content["text"]
    if content is None or content != content:  # pandas writes a missing text as NaN
        return ""
    if not isinstance(content, str | int | float):
        raise ValueError(f"a message holds {_shown(content)}, which is no text")
    return str(content)


def _shown(value: Any) -> str:
    return json.dumps(value, default=str)[:60]
