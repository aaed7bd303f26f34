"""The bridge to Lightning's Fabric, which drives a strategy as a plain loop does."""
