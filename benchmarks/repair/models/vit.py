"""google/vit-base-patch16-224."""

from inputs import crops
from transformers import ViTForImageClassification

SAMPLES = [(crop * 2 - 1,) for crop in crops(224)]
ModelUnderTest = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
ModelInputs = SAMPLES[0]
