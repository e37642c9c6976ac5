# The thesis's shorter runs: its warm-up at the higher rates, then the best rates of its search.
base: thesis-clip-b32
epochs: 23
schedule:
  phases:
    - {epochs: 10}
    - {backbone: 0.1, centers: 0.1}
