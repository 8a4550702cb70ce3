"""Conversations, with the loss on the assistant's turns."""
