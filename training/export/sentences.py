"""The files by which sentence-transformers makes a model's states into one vector."""

from functools import partial
from typing import Any, NamedTuple

from data_prep.errors import InputError
from data_prep.io import storage

MODULES, SETTINGS = "modules.json", "sentence_bert_config.json"
LIBRARY, POOLING = "config_sentence_transformers.json", "1_Pooling/config.json"
_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "max": "pooling_mode_max_tokens",
    "lasttoken": "pooling_mode_lasttoken",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
}
_COMPUTED = ("cls", "mean", "max", "lasttoken")
_KEPT_KEYS = ("prompts", "default_prompt_name", "similarity_fn_name")


class Embedder(NamedTuple):
    pooling: list[str]
    """The modes whose vectors stand side by side."""
    normalizes: bool
    length: int | None
    """The most tokens of a text."""
    lower_case: bool = False
    include_prompt: bool = True
    library: dict[str, Any] | None = None
    """Its prompts and its measure of similarity."""
    others: tuple[str, ...] = ()
    """The kinds of its modules that Lacuna does not have."""

    def check(self, name: str) -> None:
        """Raise unless Lacuna computes the same vectors."""
        unknown = [f"a module {kind}" for kind in self.others]
        if len(self.pooling) != 1 or self.pooling[0] not in _COMPUTED:
            unknown.append(f"the pooling {'+'.join(self.pooling) or 'none'}")
        if (self.library or {}).get("default_prompt_name"):
            unknown.append("a default prompt")
        if unknown:
            raise InputError(f"{name} has {unknown[0]}, which Lacuna does not implement")


def read(hf: Any, folder: str) -> Embedder | None:
    """Read it with `transformers`. None if the model is not one of sentence-transformers."""
    find = partial(hf.utils.cached_file, folder, _raise_exceptions_for_missing_entries=False)

    def settings(file: str) -> Any:
        path = find(file)
        return storage.read_json(path) if path else {}

    modules = {each["type"].rpartition(".")[2]: each["path"] for each in settings(MODULES)}
    if not modules:
        return None
    pooling = settings(f"{modules['Pooling']}/config.json") if "Pooling" in modules else {}
    modes = pooling.get("pooling_mode") or [m for m, flag in _FLAGS.items() if pooling.get(flag)]
    own = settings(SETTINGS)
    library = settings(LIBRARY)
    return Embedder(
        pooling=[modes] if isinstance(modes, str) else list(modes),
        normalizes="Normalize" in modules,
        length=own.get("max_seq_length")
        or settings("tokenizer_config.json").get("model_max_length"),
        lower_case=own.get("do_lower_case", False),
        include_prompt=pooling.get("include_prompt", True),
        library={key: library[key] for key in _KEPT_KEYS if key in library},
        others=tuple(sorted(modules.keys() - {"Transformer", "Pooling", "Normalize"})),
    )


def write(embedder: Embedder, width: int, positions: int, folder: str) -> None:
    """Write them in the layout that every version of the library reads."""
    paths = {"Transformer": "", "Pooling": POOLING.partition("/")[0]}
    if embedder.normalizes:
        paths["Normalize"] = "2_Normalize"
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(paths.items())
    ]
    pooling = {flag: mode in embedder.pooling for mode, flag in _FLAGS.items()}
    pooling_keys = {"word_embedding_dimension": width, "include_prompt": embedder.include_prompt}
    length = min(embedder.length or positions, positions)
    files = {
        MODULES: modules,
        POOLING: pooling_keys | pooling,
        SETTINGS: {"max_seq_length": length, "do_lower_case": embedder.lower_case},
        LIBRARY: embedder.library or {},
    }
    for name, content in files.items():
        storage.write_json(storage.join(folder, name), content)
