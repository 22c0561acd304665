"""Strict fakes of a GPU and its libraries. They fail on misuse that hardware often tolerates."""
