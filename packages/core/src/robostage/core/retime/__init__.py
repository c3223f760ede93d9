"""Demonstrations at another speed, as pure functions of their actions."""
