# The thesis's best model, on MS1Mv3.
base: thesis-clip-b32
model:
  backbone: clip_vit_b16
