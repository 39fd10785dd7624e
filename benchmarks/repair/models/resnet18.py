"""timm/resnet18.a1_in1k at 96 by 96 pixels."""

import timm
from inputs import crops

SAMPLES = [((crop - 0.449) / 0.226,) for crop in crops(96)]
ModelUnderTest, ModelInputs = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), SAMPLES[0]
