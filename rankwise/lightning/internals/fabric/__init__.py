"""What builds on Fabric's private names."""
