"""`embed`: each text gets a vector. Its files have no labels."""

from data_prep.tasks.classify import Classify
from data_prep.tasks.fields import Fields
from data_prep.tasks.head import Head


class Embed(Classify):
    texts = (*Classify.texts, "query", "passage", "question", "sentence1")
    has_classes = False

    def choose_fields(self, fields: Fields) -> None:
        fields.choose("text_field", self.given_text, self.texts)

    @classmethod
    def score_names(cls, head: Head) -> tuple[str, ...]:
        return ()
