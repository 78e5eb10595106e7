"""`translate`: the model writes a source text in another language."""

from data_prep.tasks.summarize import Summarize


class Translate(Summarize):
    seq_len = 128
    batch_size = 32
    texts = ("source", "src", "text", "input")
    labels = ("target", "tgt", "translation", "output")
    translates = True
    scores = ("bleu",)
