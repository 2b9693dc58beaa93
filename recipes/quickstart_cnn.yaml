# The quickstart with plain convolutions of the same channels, as a baseline
base: quickstart
model:
  args:
    blocks: [C-8-5, C-16-3]
