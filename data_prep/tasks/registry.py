"""The tasks, by their names."""

from data_prep.tasks.base import Task
from data_prep.tasks.choice import Choice
from data_prep.tasks.classify import Classify
from data_prep.tasks.embed import Embed
from data_prep.tasks.head import EMBED
from data_prep.tasks.qa import QuestionAnswering
from data_prep.tasks.summarize import Summarize
from data_prep.tasks.tag import Tag
from data_prep.tasks.translate import Translate

TASKS: dict[str, type[Task]] = {
    "classify": Classify,
    "tag": Tag,
    "qa": QuestionAnswering,
    "choice": Choice,
    "summarize": Summarize,
    "translate": Translate,
    EMBED: Embed,
}
WITH_LABELS = tuple(name for name in TASKS if name != EMBED)
"""The tasks that a user can fine-tune for and score."""
