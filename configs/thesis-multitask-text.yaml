# Adds CLIP's loss on captions. It stands at 1:4 to the margin loss, and the tasks stay at 15:85.
base: thesis-multitask
attributes:
  share: 0.124
text:
  share: 0.175
