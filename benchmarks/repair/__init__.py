"""How well `opdrift fix` repairs quantization, beside other tools and whole-model settings."""
