# What cures ArcFace's collapse, and what reaches an AUC soonest. docs/recipes.md has the results.
recipe: lfw-dev
seeds: 3
set:
  engine.precision: bf16
variants:
  thesis: {recipe: thesis-lfw-dev}
  lfw-dev: {evaluation.every_steps: 109}

  # One epoch with flips alone, and one change to it at a time. Larger images and fewer patches get other lengths.
  short: &short
    epochs: 1
    schedule.warmup_steps: 16
    augmentation: {rotation_degrees: 0, zoom: 0, shift: 0, brightness: 0, contrast: 0, saturation: 0}
  arcface: {<<: *short, head.margin: arcface}
  random-centres: {<<: *short, head.init_images: 0}
  no-layer-decay: {<<: *short, optimizer.layer_decay: 1, optimizer.lr: 4.5e-4}
  margin-warm-up: {<<: *short, schedule.margin_warmup_steps: 55}
  scale-64: {<<: *short, head.scale: 64}
  class-token: {<<: *short, model.pool: default}
  dropped-patches: {<<: *short, model.pool: default, model.args.patch_drop_rate: 0.4, epochs: 1.5}
  input-224: {<<: *short, model.pool: default, model.input_size: 224, epochs: 0.25, schedule.warmup_steps: 4}

  # The thesis's ArcFace at 112 pixels and at a rate at which it collapses, and one cure at a time.
  collapse: &collapse
    recipe: thesis-lfw-dev
    epochs: 1
    head.margin: arcface
    model.input_size: 112
    optimizer.lr: 3.0e-4
    schedule.phases: []
  collapse-neck: {<<: *collapse, model.neck: linear_bn}
  collapse-margin-warm-up: {<<: *collapse, schedule.margin_warmup_steps: 55}
  collapse-class-means: {<<: *collapse, head.init_images: 2}
