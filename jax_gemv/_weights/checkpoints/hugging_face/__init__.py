"""Hugging Face folders: a config, and safetensors files."""
