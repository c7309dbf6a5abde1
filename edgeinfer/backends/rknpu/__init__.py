"""The Rockchip NPU backend."""
