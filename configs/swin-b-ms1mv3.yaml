# Swin-B from ImageNet-22k.
base: clip-b16-ms1mv3
model:
  backbone: swin_b
