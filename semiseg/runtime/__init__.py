"""The process that semiseg runs in: its ranks, hardware, seeds and global settings."""
