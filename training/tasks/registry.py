"""The fine-tuning tasks by name. It loads torch; `data_prep/tasks/` holds their other half."""

from training.tasks import choice, classify, qa, summarize, tag, translate

TASKS = {
    "classify": classify.TASK,
    "tag": tag.TASK,
    "qa": qa.TASK,
    "choice": choice.TASK,
    "summarize": summarize.TASK,
    "translate": translate.TASK,
}
