model: resize.py
target: xnnpack
precision: fp32
verdict: clean
findings: []
date_time: '2026-12-25T20:10:55+00:00'
versions:
  python: 3.11.7
  platform: Linux-7.3.0-fc-v793-x86_64-with-glibc2.36
  opdrift: 0.1.0
  executorch: 1.6.0
  torch: 2.15.0
  torchao: 0.18.0
