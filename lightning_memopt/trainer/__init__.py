"""Adapts a session to Lightning's Trainer."""
