# Step times and the estimate only.
defaults:
  - default

trace: false
modules: false
