"""What the `fineweb` recipe's cleaning is worth to a model, when half of its corpus is spoilt.

Run it as `python -m benchmarks.cleaning CORPUS WORK [KEY=VALUE…]`. Each side trains a `gpt2-tiny`
for the same steps, and is scored on clean text that neither has seen.
"""

import argparse
import json
import random
from collections.abc import Callable
from pathlib import Path

import lacuna
from benchmarks import held_out
from pipeline.resolve.defaults import load

_BOILERPLATE = [
    "Home | News | About us | Contact | Log in",
    "This site uses cookies. By going on, you accept our cookie policy.",
    "Please enable JavaScript to see the comments.",
    "Share this",
    "Read more...",
    "All rights reserved. Privacy policy and terms of use.",
]
_CLEANING = {"languages", "filters", "dedup"}


def _menu(words: list[str], rng: random.Random) -> str:
    return "\n".join(" ".join(words[n : n + 2]).title() for n in range(0, len(words), 2))


def _keywords(words: list[str], rng: random.Random) -> str:
    few = [" ".join(rng.choices(words, k=3)) for _ in range(8)]
    return " ".join(rng.choices(few, k=len(words) // 3))


def _prices(words: list[str], rng: random.Random) -> str:
    return "\n".join(f"{word} #{rng.randrange(10**6)} ${rng.random():.2f}" for word in words[::4])


def _shuffled_letters(words: list[str], rng: random.Random) -> str:
    return " ".join("".join(rng.sample(word, len(word))) for word in words)


def _shuffled_words(words: list[str], rng: random.Random) -> str:
    """No rule is made for this."""
    return " ".join(rng.sample(words, len(words)))


_SPOILERS: list[Callable[[list[str], random.Random], str]] = [
    _menu,
    _keywords,
    _prices,
    _shuffled_letters,
    _shuffled_words,
]


def _spoil(clean: Path, spoilt: Path, documents: int) -> None:
    """Frame each document with boilerplate, and add a worthless one of about its length."""
    rng = random.Random(0)
    lines = clean.read_text().splitlines()
    with open(spoilt, "w") as file:
        for line in rng.sample(lines, min(documents, len(lines))):
            text = json.loads(line)["text"]
            for body in (text, rng.choice(_SPOILERS)(text.split(), rng)):
                page = [*rng.sample(_BOILERPLATE, 2), body, *rng.sample(_BOILERPLATE, 2)]
                print(json.dumps({"text": "\n".join(page)}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("work", type=Path)
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--documents", type=int, default=3000, help="taken from the corpus")
    arguments = parser.parse_intermixed_args()
    work = arguments.work
    held_out.split(arguments.corpus, work)
    _spoil(work / "train.jsonl", work / "spoilt.jsonl", arguments.documents)
    keys = dict(word.split("=", 1) for word in arguments.keys)
    cleaning = load("fineweb").data.model_dump(include=_CLEANING)
    sides = {"as it is": {}, "cleaned": {f"data.{key}": value for key, value in cleaning.items()}}
    for number, (name, own) in enumerate(sides.items()):
        paths = {"data.input": work / "spoilt.jsonl", "out": work / f"run{number}"}
        result = lacuna.run("gpt2-tiny", keys | own | paths)
        bits = held_out.scores(str(result.model), work)["bits_per_byte"]
        print(json.dumps({"corpus": name, "bits_per_byte": round(bits, 3)}), flush=True)


if __name__ == "__main__":
    main()
