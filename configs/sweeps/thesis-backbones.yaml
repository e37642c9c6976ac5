# The thesis's comparison of backbones, on VGGFace2 packed with --min-size 201. Only CLIP starts from trained weights.
recipe: thesis-vggface2
set:
  head.margin: arcface
  model.pretrained: false
  evaluation.every_steps: 5860  # an epoch of 1.5 million images
variants:
  clip: {model.backbone: clip_vit_b32, model.pretrained: true}
  swin: {model.backbone: swin_t}
  flatten: {model.backbone: flatten_swin_t}
  biformer: {model.backbone: biformer_b}
  smt: {model.backbone: smt_b}
  cmt: {model.backbone: cmt_ti}
  dat: {model.backbone: dat_t}
  resnet: {model.backbone: resnet50}
