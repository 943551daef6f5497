"""Conversions between redshifts and velocities."""

import numpy as np

from lae_plugin.constants import C_KMS


def compute_velocity_offset(z: np.ndarray, z_reference: np.ndarray) -> np.ndarray:
    """The velocity of `z` relative to `z_reference`, in km/s; positive toward the red."""
    return C_KMS * (np.asarray(z) - np.asarray(z_reference)) / (1 + np.asarray(z_reference))


def compute_systemic_redshift(z_lya: np.ndarray, delta_v: np.ndarray | float) -> np.ndarray:
    """The redshift that lies `delta_v` km/s from that of the red peak of Lya."""
    return z_lya + delta_v / C_KMS * (1 + z_lya)
