"""The join of a run's results into one of DESI's redshift catalogs."""

from lae_plugin.zcatalog.augment import ZcatalogSummary, augment_zcatalog

__all__ = ["ZcatalogSummary", "augment_zcatalog"]
