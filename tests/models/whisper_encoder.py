"""The encoder of openai/whisper-tiny on thirty seconds of a warbling tone in noise."""

import numpy as np
from transformers import WhisperFeatureExtractor, WhisperModel

_NAME = "openai/whisper-tiny"
_TIME = np.arange(30 * 16_000) / 16_000
_SOUND = np.sin(2 * np.pi * 300 * _TIME + 60 * np.sin(5 * _TIME)) / 4 + np.random.default_rng(0).normal(
    0, 0.01, _TIME.size
)
_FEATURES = WhisperFeatureExtractor.from_pretrained(_NAME)(_SOUND, sampling_rate=16_000, return_tensors="pt")

ModelUnderTest = WhisperModel.from_pretrained(_NAME).encoder.eval()
ModelInputs = (_FEATURES.input_features.contiguous(),)
