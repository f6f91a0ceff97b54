"""Opens DCP folders, torch files and safetensors, and describes each with a `Manifest`."""
