# Pretrains a small BART with each of its five noisers, and compares them on the task in data.train.
stages:
  permutation:
    extends: bart-tiny
    objective: {permute: 1, infill: 0}
  permutation-task:
    task: {name: classify}
    model: {init: "@permutation"}
  masking:
    extends: bart-tiny
    data: {prepared: "@permutation"}
    objective: {permute: 0, infill: 0, mask: 0.15}
  masking-task:
    task: {name: classify}
    model: {init: "@masking"}
  deletion:
    extends: bart-tiny
    data: {prepared: "@permutation"}
    objective: {permute: 0, infill: 0, delete: 0.15}
  deletion-task:
    task: {name: classify}
    model: {init: "@deletion"}
  infilling:
    extends: bart-tiny
    data: {prepared: "@permutation"}
    objective: {permute: 0, infill: 0.3}
  infilling-task:
    task: {name: classify}
    model: {init: "@infilling"}
  rotation:
    extends: bart-tiny
    data: {prepared: "@permutation"}
    objective: {permute: 0, infill: 0, rotate: 1}
  rotation-task:
    task: {name: classify}
    model: {init: "@rotation"}
