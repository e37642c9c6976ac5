# The thesis's seven tasks, one in each step, from VGGFace2's own attribute files. Gender weighs most; the thesis gives
# no weights. Those files label 0.9% of the images, so a quarter of each batch is drawn from them.
base: thesis-vggface2
attributes:
  tasks: {gender: 3, hair_color: 1, long_hair: 1, glasses: 1, wearing_hat: 1, mustache_or_beard: 1, mouth_open: 1}
  combine:
    hair_color: [black_hair, blond_hair, brown_hair, gray_hair]
    glasses: [sunglasses, eyeglasses]
  mode: roulette
  share: 0.15
  labelled_share: 0.25
