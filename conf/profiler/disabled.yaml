defaults:
  - default

enabled: false
