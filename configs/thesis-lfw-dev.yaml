# The thesis's method on the network of lfw-dev, with phases and rates fitted to a few thousand faces.
base: thesis-clip-b32
global_batch_size: 64
epochs: 2
log_every: 20

data:
  run_length: 1

model:
  backbone: timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k

optimizer:
  lr: 3.0e-5

schedule:
  phases:
    - {epochs: 0.2}
    - {epochs: 1.5}
    - {backbone: 0.1, centers: 0.1}
