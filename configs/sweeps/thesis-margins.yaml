# ArcFace against CosFace, as in the thesis and with the BatchNorm neck. Watch eval/impostor_cosine for the collapse.
recipe: thesis-vggface2
grid:
  head.margin: [arcface, cosface]
  model.neck: [linear, linear_bn]
