# A small network from fresh weights, for checking shards and a set-up: 50 steps in seconds on a CPU.
global_batch_size: 48
max_steps: 50
log_every: 10

data:
  run_length: 1

model:
  backbone: timm:resnet10t
  args: {channels: [16, 32, 64, 128], stem_width: 16}
  input_size: 56
  embedding_size: 128

head:
  scale: 24
  optimizer: {name: adamw, lr: 0.02, weight_decay: 0}

optimizer:
  lr: 3.0e-3

schedule:
  warmup_steps: 5

engine:
  precision: fp32 # a network this small gains nothing from bf16
  compile: false # it would take longer than the run
