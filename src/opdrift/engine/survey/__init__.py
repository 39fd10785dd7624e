"""The worker's half of `opdrift survey`: it draws one-operator cases, and tries many in one lowering."""
