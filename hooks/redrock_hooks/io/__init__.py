"""DESI's file formats. This package imports neither the plugin manager nor the driver."""
