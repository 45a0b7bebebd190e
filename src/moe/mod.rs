//! One routed layer, across all tiers and devices.
