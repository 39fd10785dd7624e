model: upsampler.py
target: xnnpack
precision: int8
verdict: diverged
findings:
- Off by up to 98 LSB on its own inputs (rounding explains 2).
date_time: '2026-12-25T10:34:07+00:00'
versions:
  python: 3.11.7
  platform: Linux-7.3.0-fc-v793-x86_64-with-glibc2.36
  opdrift: 0.1.0
  executorch: 1.6.0
  torch: 2.15.0
  torchao: 0.18.0
