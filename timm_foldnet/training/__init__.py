"""Recipes, the training loop, run folders and evaluation."""
