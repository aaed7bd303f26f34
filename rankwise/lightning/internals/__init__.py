"""Every use of Lightning's private names. Tested against the oldest and newest Lightning that we support."""
