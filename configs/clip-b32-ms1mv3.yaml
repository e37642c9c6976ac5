# A quarter of clip-b16-ms1mv3's arithmetic.
base: clip-b16-ms1mv3
model:
  backbone: clip_vit_b32
