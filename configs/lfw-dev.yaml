# Fine-tunes a small ImageNet ViT on a few thousand aligned faces. It needs no GPU.
global_batch_size: 64
epochs: 6
log_every: 20

data:
  run_length: 1

augmentation:
  rotation_degrees: 8
  zoom: 0.08
  shift: 0.04
  brightness: 0.25
  contrast: 0.25
  saturation: 0.3

model:
  backbone: timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k
  pretrained: true
  input_size: 112
  pool: flatten

head:
  scale: 16  # enough for a thousand classes
  cosine_margin: 0.3
  optimizer: {name: sgd, lr: 0.1}

optimizer:
  lr: 1.0e-3
  layer_decay: 0.8
  beta2: 0.99

schedule:
  warmup_steps: 50
