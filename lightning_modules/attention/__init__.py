"""Attention over packed rows, in which no chunk sees another."""
