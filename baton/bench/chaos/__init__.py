"""`baton bench chaos`: breaks a real cluster under load, and checks every answer."""
