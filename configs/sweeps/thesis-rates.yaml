# The thesis's grid search over both rates, on a part of VGGFace2. thesis-settings has its other axes.
recipe: thesis-vggface2
seeds: 3
set:
  data.max_images: 100000
  epochs: 20
  head.margin: arcface
  schedule.phases: []
  evaluation.every_steps: 391  # an epoch
grid:
  optimizer.lr: [1.0e-5, 1.0e-6, 1.0e-7, 1.0e-8]
  head.optimizer.lr: [1.0e-1, 1.0e-2, 1.0e-3, 1.0e-4, 1.0e-5]
  model.pretrained: [true, false]
