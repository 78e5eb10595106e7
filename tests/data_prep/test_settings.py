import pytest

from data_prep.errors import InputError
from data_prep.settings import check_new_run
from pipeline.resolve.defaults import load


@pytest.mark.parametrize(
    ("keys", "limit"),
    [
        ("data.processes=100000", "1024"),
        ("data.noised_copies=1e9", "10000"),
        ("data.seq_len=1e9", "1048576"),
        ("tokenizer.vocab_size=1e9", "2097152"),
        ("data.min_chars=500 data.max_chars=100", "min_chars=500 is above data.max_chars=100"),
    ],
)
def test_an_absurd_value_is_refused_with_its_limit(keys, limit):
    with pytest.raises(InputError, match=limit):
        load("xlnet-tiny", keys.split())


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        *((f"data.language={name}", "ISO 639-1") for name in ("xx", "klingon", "portuguese", "PT")),
        ("tokenizer.sample_chars=1e15", "10,000,000,000"),
    ],
)
def test_what_earlier_releases_ran_with_loads_but_starts_no_new_run(key, cause):
    recipe = load("bert-tiny", [key])
    with pytest.raises(InputError, match=cause):
        check_new_run(recipe.data, recipe.tokenizer)


@pytest.mark.parametrize("language", ["no", "la", "pt-BR", "fil"])
def test_real_languages_are_taken(language):
    recipe = load("bert-tiny", [f"data.language={language}"])
    check_new_run(recipe.data, recipe.tokenizer)
    assert recipe.data.language == language
