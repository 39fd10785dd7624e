"""Keeps the upsampler right. The fixture `opdrift` comes with the package."""

from pathlib import Path

from upsampler import ModelInputs, ModelUnderTest


def test_upsampler(opdrift):
    opdrift.assert_matches(ModelUnderTest, ModelInputs, recipe=Path(__file__).with_name("upsampler.recipe.json"))
