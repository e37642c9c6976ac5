# The thesis's long run of Swin, on MS1Mv3.
base: thesis-clip-b32
model:
  backbone: swin_b
