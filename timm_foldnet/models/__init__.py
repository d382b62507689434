"""The FoldNet model and its place in timm."""
