"""Mock engines. This package is copied into their images, so it imports nothing of dynorig's."""
