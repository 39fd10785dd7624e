"""What quantization does to a language model's predictions."""
