"""What an agent may do, decided and enforced outside the model."""
