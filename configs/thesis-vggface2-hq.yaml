# Swin on the restored images, packed with --image-size 448: the nearest to their 500 pixels that its windows tile.
base: thesis-vggface2
micro_batch_size: 32
model:
  backbone: swin_t
  input_size: 448
