# Fine-tunes a small ImageNet ViT to tell FER2013's seven expressions apart. It needs no GPU.
global_batch_size: 32
epochs: 6
log_every: 20

data:
  run_length: 1

# A detector frames a face a little differently each time.
augmentation:
  rotation_degrees: 10
  zoom: 0.1
  shift: 0.05
  brightness: 0.15
  contrast: 0.2

model:
  backbone: timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k
  pretrained: true
  input_size: 112

attributes:
  tasks: expression
  share: 1  # the set has no identities
  lr: 5.0e-3

optimizer:
  lr: 6.0e-4
  layer_decay: 0.85
  beta2: 0.99

schedule:
  warmup_steps: 30
