"""Tools with which users check numerical correctness, machine configuration and speed."""
