# The long run of Strýček, "Vision transformery pro rozpoznávání tváří" (2024), on MS1Mv3. The other thesis recipes
# build on it. The thesis gives no batch size, margin or momentum, and no length for the last two phases.
global_batch_size: 256
micro_batch_size: 128
epochs: 110

model:
  backbone: clip_vit_b32
  pretrained: true
  neck: linear

head:
  margin: cosface
  init_images: 0
  optimizer: {name: sgd, lr: 0.1, weight_decay: 0}

optimizer: {name: adamw, lr: 1.0e-5, weight_decay: 0}  # plain Adam

schedule:
  final_fraction: 0.1
  phases:  # the thesis began the last when progress slowed: add schedule.patience for that
    - {epochs: 10}
    - {epochs: 70}
    - {backbone: 0.1, centers: 0.1}

engine:
  clip_norm: null
