"""Reads checkpoint files directly: `.metadata`, torch files and safetensors."""
