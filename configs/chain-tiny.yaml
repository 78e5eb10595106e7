# Pretrains a small BERT on data.input, distils it, and fine-tunes the student on data.train.
stages:
  pretrain:
    extends: bert-tiny
  distill:
    extends: distill-tiny
    teacher: "@pretrain"
    data: {prepared: "@pretrain"}
  finetune:
    task: {name: classify}
    model: {init: "@distill"}
