# The rest of the thesis's grid search, at its best rates, with and without its warm-up at ten times those.
recipe: thesis-multitask
seeds: 3
set:
  data.max_images: 100000
  epochs: 20
  head.margin: arcface
  evaluation.every_steps: 391  # an epoch
grid:
  model.embedding_size: [512, 1024]
  attributes.share: [0.1, 0.15, 0.25, 0.4]
  schedule.decay: [cosine, polynomial]
variants:
  warm-up:
  no-warm-up: {schedule.phases: [{backbone: 0.1, centers: 0.1}]}
