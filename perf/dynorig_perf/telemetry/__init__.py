"""What the server, the GPUs and the client did during a point."""
