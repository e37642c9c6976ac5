# DeepFace from fresh weights, on the same faces. It wants far more than a few thousand.
base: fer2013
global_batch_size: 64
epochs: 10

model:
  backbone: deepface
  pretrained: false
  input_size: 152

optimizer:
  lr: 2.0e-4
  layer_decay: 1
