# A student with half of the layers of teacher=MODEL; minutes on a laptop for a -tiny teacher.
distill: {narrower: pruned}
train: {steps: 200, batch_size: 16, warmup_steps: 20, eval_examples: 128}
