"""The PyTorch operator, its derivatives and its entry from Dynamo."""
