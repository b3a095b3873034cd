"""The bundled measures, a file each. Every file lists its own in `MEASURES`."""
