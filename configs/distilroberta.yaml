# DistilRoBERTa at 82M parameters, a student of a RoBERTa of base size.
extends: distilbert
tokenizer: {vocab_size: 50265, algorithm: byte_bpe}
model: {family: roberta}
