"""The layout of sparse YOLO: convolutions as sparse matrices."""
