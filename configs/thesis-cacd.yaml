# Fine-tunes a finished run of thesis-vggface2 on CACD, at that run's later rates.
base: thesis-vggface2
init_from: runs/thesis-vggface2
epochs: 10
head:
  optimizer: {lr: 0.01}
optimizer:
  lr: 1.0e-6
schedule:
  phases: []
